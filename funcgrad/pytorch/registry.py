"""The registry of PyTorch's private names and of those that funcgrad patches.

Each is declared once in this package, with the feature that needs it, and looked up on first use.
So a PyTorch that has dropped a name costs that feature alone. Nothing here imports torch.
"""

from __future__ import annotations

import pkgutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import wraps
from importlib import import_module
from typing import Any

NAMES: list[TorchName] = []


class TorchVersionError(RuntimeError):
    """The installed PyTorch lacks something that one feature of funcgrad needs."""


class TorchName:
    """Something in PyTorch, by its dotted path. Several paths are its homes in several versions."""

    def __init__(self, *paths: str, needed_for: str) -> None:
        self.paths, self.needed_for = paths, needed_for
        self._home: tuple[Any, str] | None = None
        NAMES.append(self)

    @property
    def exists(self) -> bool:
        return self._find() is not None

    @property
    def value(self) -> Any:
        return getattr(*self._required())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.value(*args, **kwargs)

    def patched(self, value: Any) -> AbstractContextManager[None]:
        return patched(*self._required(), value)

    def wrapped(self, around: Callable[..., Any]) -> AbstractContextManager[None]:
        return wrapped(*self._required(), around)

    def _required(self) -> tuple[Any, str]:
        home = self._find()
        if home is None:
            raise TorchVersionError(
                f"funcgrad needs {self.paths[0]} for {self.needed_for}, and torch "
                f"{import_module('torch').__version__} does not have it. Use another version of "
                "torch, or a newer funcgrad."
            )
        return home

    def _find(self) -> tuple[Any, str] | None:
        if self._home is not None and hasattr(*self._home):
            return self._home
        for path in self.paths:
            parent, _, name = path.rpartition(".")
            try:
                owner = pkgutil.resolve_name(parent)
            except (ImportError, AttributeError):
                continue
            if hasattr(owner, name):
                self._home = owner, name
                return self._home
        return None


@contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute of a class or a Python module for the length of a block."""
    own = vars(owner).get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if own is None:
            delattr(owner, name)
        else:
            setattr(owner, name, own)


def wrapped(owner: Any, name: str, around: Callable[..., Any]) -> AbstractContextManager[None]:
    """Patch a function with one that calls `around(original, *args, **kwargs)`."""
    original = getattr(owner, name)

    @wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    return patched(owner, name, replacement)
