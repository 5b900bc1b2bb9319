"""Replaces a function under every name that a loaded module has for it.

`from os import remove` makes such a name, and so does much of the standard library. A replacement
that something still holds after the block passes its calls on to the original.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import update_wrapper
from types import FunctionType, ModuleType
from typing import Any
from weakref import WeakSet

from funcgrad.pytorch.registry import patched

Function = Callable[..., Any]
_ABILITIES = ("supports_dir_fd", "supports_fd", "supports_follow_symlinks")
_made: WeakSet[Any] = WeakSet()
"""The replacements that something still holds, such as a module that was imported meanwhile."""


class _Replacement:
    """Like a built-in function and unlike one of Python, it does not become a method in a class."""

    def __init__(self, original: Function, around: Function) -> None:
        self.original = original
        self.around: Function | None = around
        update_wrapper(self, original, updated=())
        _made.add(self)

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        if self.around is None:
            return self.original(*args, **kwargs)
        return self.around(self.original, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.original, name)

    def __instancecheck__(self, instance: object) -> bool:
        return isinstance(self.original, type) and isinstance(instance, self.original)

    def __reduce__(self) -> str:
        return self.original.__name__


@contextmanager
def replaced(arounds: Sequence[tuple[Function, Function]]) -> Iterator[None]:
    """Each pair is a function, and one to be called as `around(function, *args, **kwargs)`."""
    replacements = {}
    for function, around in arounds:
        if isinstance(function, _Replacement) and function.around is None:
            function = function.original
        replacements[id(function)] = _Replacement(function, around)
    with ExitStack() as stack:
        for replacement in replacements.values():
            stack.callback(setattr, replacement, "around", None)
            for able in (getattr(os, name) for name in _ABILITIES):
                if replacement.original in able:
                    able.add(replacement)
                    stack.callback(able.discard, replacement)
        # Unlike `id`, this raises no audit event, which would call the diversion's hook each time.
        identity = object.__hash__
        wanted = set(map(identity, (*(each.original for each in replacements.values()), *_made)))
        for owner in _owners():
            # Thousands of modules are loaded, and nearly none has such a name.
            values = [*vars(owner).values()]
            if not isinstance(owner, type) and wanted.isdisjoint(map(identity, values)):
                continue
            for name, value in list(vars(owner).items()):
                if type(value) is staticmethod:
                    value = value.__func__
                elif type(value) is _Replacement and value.around is None:
                    value = value.original
                if id(value) in replacements:
                    stack.enter_context(patched(owner, name, replacements[id(value)]))
                elif type(value) is FunctionType and isinstance(owner, type) and value.__defaults__:
                    stack.callback(setattr, value, "__defaults__", value.__defaults__)
                    value.__defaults__ = tuple(
                        replacements.get(id(d), d) for d in value.__defaults__
                    )
        yield


def _owners() -> list[object]:
    """Parts of the standard library keep functions in classes, or as their methods' defaults."""
    modules = [module for module in list(sys.modules.values()) if type(module) is ModuleType]
    helpers = [m for m in modules if vars(m).get("__name__") in ("pathlib", "glob", "tempfile")]
    classes = [value for m in helpers for value in vars(m).values() if isinstance(value, type)]
    return [*modules, *classes]
