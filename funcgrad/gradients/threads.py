"""Notices work that the loss hands to another thread, where a transform does not reach."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from funcgrad.gradients.engine import NeedsLoop, unsupported
from funcgrad.gradients.stateless_mode import StatelessMode
from funcgrad.pytorch.modes import function_modes
from funcgrad.pytorch.registry import wrapped

_ESCAPED = "escaped from inside a function being vmapped"
_REASON = "a part of the loss runs in another thread, or keeps a tensor from an earlier sample"
_escapes = 0


def _hand_over(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if any(isinstance(mode, StatelessMode) for mode in function_modes()):
        raise unsupported("a part of the loss runs in another thread")
    return original(*args, **kwargs)


def _note_error(original: Callable[..., object], arguments: Any) -> None:
    """A worker that was started earlier may die, and only leave its result out of a sum."""
    global _escapes
    if _ESCAPED in str(arguments.exc_value):
        _escapes += 1
    else:
        original(arguments)


@contextmanager
def refusing_threads() -> Iterator[None]:
    before = _escapes
    try:
        with (
            wrapped(threading.Thread, "start", _hand_over),
            wrapped(ThreadPoolExecutor, "submit", _hand_over),
            wrapped(threading, "excepthook", _note_error),
        ):
            yield
    except Exception as error:
        if _escapes == before and _ESCAPED not in str(error):
            raise
        raise NeedsLoop(_REASON) from None
    if _escapes != before:
        raise NeedsLoop(_REASON)
