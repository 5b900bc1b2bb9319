"""Changes to Python and PyTorch that hold for all threads while any of them is in a pass."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

Undo = Callable[[], None]


class Patches:
    """A context that makes its changes on the first entry, and undoes them on the last exit."""

    def __init__(self, *changes: Callable[[], Undo]) -> None:
        self._changes, self._lock, self._users = changes, threading.Lock(), 0
        self._undo: list[Undo] = []

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._undo = [change() for change in self._changes]
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            while self._undo and not self._users:
                self._undo.pop()()


def redirect_method(owner: type, name: str, handler: Callable[..., Any]) -> Undo:
    """Send each call to `handler(original, self, *args)`."""
    original = vars(owner)[name]
    setattr(owner, name, lambda *args, **kwargs: handler(original, *args, **kwargs))
    return lambda: setattr(owner, name, original)
