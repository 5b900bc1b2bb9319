"""The places in PyTorch that every training script passes, whichever trainer it uses."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any, Protocol

import torch
from torch import nn
from torch.optim import Optimizer

from funcgrad.pytorch.private import backward_calls, is_faking
from funcgrad.pytorch.registry import patched


class Listener(Protocol):
    """It only hears of the outermost call of each kind."""

    def module_made(self, module: nn.Module) -> None: ...
    def optimizer_made(self, optimizer: Optimizer) -> None: ...
    def module_called(self, module: nn.Module, arguments: Any) -> None: ...
    def backward_begins(self, roots: Any, accumulates: bool) -> None: ...
    def backward_reenters(self) -> None: ...
    def steps(self, optimizer: Optimizer, step: Callable[[], Any], closure: Any) -> Any: ...
    def skipped(self, optimizer: Optimizer) -> None: ...


@contextmanager
def reporting_to(listener: Listener) -> Iterator[None]:
    with ExitStack() as stack:
        _Events(listener, stack).install()
        yield


def _around(stack: ExitStack, owner: Any, name: str, around: Callable[..., Any]) -> Any:
    """Replace a function by one that calls `around(original, *args, **kwargs)`."""
    original = getattr(owner, name)

    @wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    stack.enter_context(patched(owner, name, replacement))
    return replacement


def _subclasses(kind: type[Optimizer]) -> list[type[Optimizer]]:
    return [each for child in kind.__subclasses__() for each in (child, *_subclasses(child))]


class _Events:
    def __init__(self, listener: Listener, stack: ExitStack) -> None:
        self._listener, self._stack = listener, stack
        self._thread = threading.local()
        self._in_backward = self._in_step = False
        self._steps = 0
        self._step_functions: set[Any] = set()

    def install(self) -> None:
        around = partial(_around, self._stack)
        for name in ("__init__", "__setstate__"):  # A deep copy only calls the second.
            around(nn.Module, name, self._module_made)
            around(Optimizer, name, self._optimizer_made)
        around(nn.Module, "__call__", self._call)
        around(torch.GradScaler, "step", self._scaled_step)
        self._stack.enter_context(backward_calls(self._backward))
        for kind in _subclasses(Optimizer):  # A callable may step an older optimizer.
            self._watch_steps(kind)

    def _module_made(self, original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> None:
        original(module, *args, **kwargs)
        self._listener.module_made(module)

    def _optimizer_made(self, original: Any, optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        self._watch_steps(type(optimizer))
        self._listener.optimizer_made(optimizer)

    def _watch_steps(self, kind: type[Optimizer]) -> None:
        # A class that PyTorch has not hooked only passes its steps on to another optimizer.
        if kind.step not in self._step_functions and getattr(kind.step, "hooked", False):
            self._step_functions.add(_around(self._stack, kind, "step", self._step))

    def _call(self, original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or self._in_backward or vars(self._thread):
            return original(module, *args, **kwargs)
        self._listener.module_called(module, (args, kwargs))
        self._thread.in_module = True
        try:
            return original(module, *args, **kwargs)
        finally:
            del self._thread.in_module

    def _backward(self, roots: Any, accumulates: bool, run: Callable[[], Any]) -> Any:
        if is_faking():  # The compiler is tracing.
            return run()
        if self._in_backward:
            self._listener.backward_reenters()
            return run()
        self._listener.backward_begins(roots, accumulates)
        self._in_backward = True
        try:
            return run()
        finally:
            self._in_backward = False

    def _step(self, original: Any, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        step = partial(original, optimizer, *args, **kwargs)
        if self._in_step:  # An optimizer inside another.
            return step()
        closure = kwargs.get("closure", args[0] if args else None)
        self._in_step, self._steps = True, self._steps + 1
        try:
            return self._listener.steps(optimizer, step, closure if callable(closure) else None)
        finally:
            self._in_step = False

    def _scaled_step(
        self, original: Any, scaler: Any, optimizer: Any, *args: Any, **kw: Any
    ) -> Any:
        before = self._steps
        result = original(scaler, optimizer, *args, **kw)
        if self._steps == before:
            self._listener.skipped(optimizer)
        return result
