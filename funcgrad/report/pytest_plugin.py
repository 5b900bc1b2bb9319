"""Shows the whole report when `assert report` fails, since pytest cuts a repr at 240 characters.

pytest loads this module through the package's entry point, so it must not import torch.
"""

from __future__ import annotations

import traceback
from collections.abc import Generator
from typing import Any

import pytest

from funcgrad.report.data import Report

_KEPT = 110  # pytest keeps at least this many characters at each end of a repr.


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(call: Any) -> Generator[None, Any, None]:
    failure = (yield).get_result().longrepr
    error = call.excinfo and call.excinfo.value
    if isinstance(error, AssertionError) and hasattr(failure, "addsection"):
        for text in _quoted_reports(error):
            failure.addsection("funcgrad report", text)


def _quoted_reports(error: AssertionError) -> list[str]:
    """The reports that the message quotes. A rewritten assert keeps its operands as locals."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    values = [v for f in frames[-1:] for v in (*f.f_locals.values(), *f.f_globals.values())]
    # `isinstance` would read `__class__`, which wakes other libraries' lazy proxies.
    texts = dict.fromkeys(repr(value) for value in values if type(value) is Report)
    return [text for text in texts if _is_quoted(text, str(error))]


def _is_quoted(text: str, message: str) -> bool:
    ends = text[:_KEPT], text[-_KEPT:]
    return all(end.replace("\n", "\\n") in message for end in ends)
