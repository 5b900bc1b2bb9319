"""The observers that a request can name. Each yields plain data, and fills it during the run."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from funcgrad.replay.context import RunContext
from funcgrad.replay.observers.first_calls import first_calls
from funcgrad.replay.observers.nonfinite import nonfinite
from funcgrad.replay.observers.precision import compensated_sums, flushes
from funcgrad.replay.observers.trace import trace

OBSERVERS: dict[str, Callable[[RunContext], AbstractContextManager[Any]]] = {
    "trace": trace,
    "terms": partial(trace, in_full=True),
    "first_calls": first_calls,
    "nonfinite": nonfinite,
    "compensated_sums": compensated_sums,
    "flushes": flushes,
}
