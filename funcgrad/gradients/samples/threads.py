"""Notices work that the loss hands to another thread, where `vmap` does not reach."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from funcgrad.gradients.engine import NeedsLoop

_ESCAPED = "escaped from inside a function being vmapped"
_REASON = "a part of the loss runs in another thread, or keeps a tensor from an earlier sample"
_escapes = 0


def redirect_thread_errors() -> Callable[[], None]:
    """A thread that dies may only leave its result out of a sum. Returns what undoes this."""
    original = threading.excepthook

    def note(arguments: Any) -> None:
        global _escapes
        if _ESCAPED in str(arguments.exc_value):
            _escapes += 1
        else:
            original(arguments)

    threading.excepthook = note
    return lambda: setattr(threading, "excepthook", original)


@contextmanager
def refusing_escapes() -> Iterator[None]:
    before = _escapes
    try:
        yield
    except Exception as error:
        if _escapes == before and _ESCAPED not in str(error):
            raise
        raise NeedsLoop(_REASON) from None
    if _escapes != before:
        raise NeedsLoop(_REASON)
