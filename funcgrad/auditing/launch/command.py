"""One start of a command."""

from __future__ import annotations

import os
import shlex
import signal
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from funcgrad.auditing.error import ScriptError
from funcgrad.auditing.folder import Start, process_name, receive
from funcgrad.auditing.launch.waiting import failure, has_all_ranks, late, no_step, wait
from funcgrad.auditing.launch.workspace import clean_up, environment, uninterrupted
from funcgrad.auditing.processes import POLL, kill_group, leased

_TAIL = 1 << 16


@dataclass(frozen=True)
class Command:
    words: Sequence[str]
    writable: Sequence[Path] = ()

    @property
    def cautions(self) -> Sequence[str]:
        return ()

    def __str__(self) -> str:
        return f"`{shlex.join(self.words)}`"

    def run(self, start: Start, step: int, timeout: float | None) -> None:
        """Returns once every rank has written its step, and all processes are gone."""
        with leased(start), self.started(start) as process:
            in_time = wait(start, lambda: process.poll() is not None, timeout)
            status = process.poll()
        if has_all_ranks(start):
            return
        if start.files("failed"):
            what = receive(start.files("failed")[0])
        elif not in_time:
            what = late(step, timeout)
        elif status:
            what = ending(status)
        else:
            what = no_step(start, step)
        raise failure(str(self), what, _output(start))

    @contextmanager
    def started(self, start: Start) -> Iterator[subprocess.Popen[bytes]]:
        with start.file("output", process_name()).open("wb") as output:
            try:
                process = subprocess.Popen(
                    self.words,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    env=os.environ | environment(start),
                    start_new_session=True,
                )
            except OSError as error:
                raise ScriptError(f"{self} could not be started: {error.strerror}.") from None
        try:
            yield process
        finally:
            with uninterrupted():
                kill_group(process.pid)
                process.wait()
                if not has_all_ranks(start):
                    time.sleep(10 * POLL)  # A rank that was just started has yet to sign in.
                clean_up(start)


def ending(status: int) -> str:
    if status < 0:
        return f"was ended by a signal ({signal.strsignal(-status)})"
    return f"failed with exit status {status}"


def _output(start: Start) -> str:
    parts = []
    for path in start.files("output"):
        with path.open("rb") as file:
            file.seek(max(path.stat().st_size - _TAIL, 0))
            parts.append(file.read().decode(errors="replace"))
    return "\n".join(parts)
