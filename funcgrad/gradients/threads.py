"""Notices work that the loss hands to another thread, where a transform does not reach."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

from funcgrad.gradients.engine import NeedsLoop, unsupported
from funcgrad.gradients.patches import Patches, Undo, redirect_method
from funcgrad.gradients.stateless_mode import StatelessMode
from funcgrad.pytorch.private import function_modes

_ESCAPED = "escaped from inside a function being vmapped"
_REASON = "a part of the loss runs in another thread, or keeps a tensor from an earlier sample"
_escapes = 0


def _hand_over(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if any(isinstance(mode, StatelessMode) for mode in function_modes()):
        raise unsupported("a part of the loss runs in another thread")
    return original(*args, **kwargs)


def _redirect_errors() -> Undo:
    """A worker that was started earlier may die, and only leave its result out of a sum."""
    original = threading.excepthook

    def note(arguments: Any) -> None:
        global _escapes
        if _ESCAPED in str(arguments.exc_value):
            _escapes += 1
        else:
            original(arguments)

    threading.excepthook = note
    return lambda: setattr(threading, "excepthook", original)


_watching = Patches(
    partial(redirect_method, threading.Thread, "start", _hand_over),
    partial(redirect_method, ThreadPoolExecutor, "submit", _hand_over),
    _redirect_errors,
)


@contextmanager
def refusing_threads() -> Iterator[None]:
    before = _escapes
    try:
        with _watching:
            yield
    except Exception as error:
        if _escapes == before and _ESCAPED not in str(error):
            raise
        raise NeedsLoop(_REASON) from None
    if _escapes != before:
        raise NeedsLoop(_REASON)
