"""What reaches standard output, and in which colour."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout

from funcgrad.report.data import Report, Verdict

_STDOUT, _STDERR = 1, 2


def terminal_text(report: Report) -> str:
    """The printed report, with a coloured verdict at a terminal that wants colour."""
    if not sys.stdout.isatty() or "NO_COLOR" in os.environ or os.environ.get("TERM") == "dumb":
        return str(report)
    colour = 32 if report.ok else 33 if report.verdict is Verdict.INCONCLUSIVE else 31
    verdict = report.verdict.value.upper()
    return str(report).replace(f"{verdict}:", f"\x1b[1;{colour}m{verdict}\x1b[0m:", 1)


def show(text: str) -> None:
    """Print, also where the terminal lacks a character or the reader has left, as `head` does."""
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), _STDOUT)


def complain(text: str) -> None:
    print(f"funcgrad: {text}", file=sys.stderr)


def divert_stdout() -> None:
    """From now on, send to standard error what Python, C code or a child process prints."""
    sys.stdout.flush()
    os.dup2(_STDERR, _STDOUT)


@contextmanager
def stdout_diverted() -> Iterator[None]:
    original = os.dup(_STDOUT)
    try:
        divert_stdout()
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(original, _STDOUT)
        os.close(original)
