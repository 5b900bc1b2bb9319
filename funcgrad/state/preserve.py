"""Puts modules, optimizers, random state and global switches back as they were."""

from __future__ import annotations

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from funcgrad.state.private import accumulate_hooks, gradient_hooks
from funcgrad.state.randomness import RandomState
from funcgrad.state.reach import Reach

_backends: Any = torch.backends
_SWITCHES: list[tuple[Callable[[], Any], Callable[[Any], object]]] = [
    (torch.get_default_dtype, torch.set_default_dtype),
    (_backends.mha.get_fastpath_enabled, _backends.mha.set_fastpath_enabled),
    (lambda: _backends.mkldnn.enabled, lambda on: setattr(_backends.mkldnn, "enabled", on)),
    (lambda: _backends.cudnn.enabled, lambda on: setattr(_backends.cudnn, "enabled", on)),
]


class Snapshot:
    """Attributes and the containers among them, by identity. Tensors' values are not its job."""

    def __init__(self, found: Reach) -> None:
        self._filled: list[tuple[Any, Any]] = []
        self._empty: list[Any] = []
        for module in found.modules:
            self._keep(vars(module), depth=1)
        for helper in found.helpers:
            self._keep(vars(helper), depth=3)
        self._hooks = [
            (table, tensor, dict(table(tensor)))
            for tensor in found.tensors
            for table in (gradient_hooks, accumulate_hooks)
        ]

    def _keep(self, container: Any, depth: int) -> None:
        self._filled.append((container, container.copy()))
        if not depth or isinstance(container, set):
            return
        for value in container.values() if isinstance(container, dict) else container:
            if isinstance(value, (dict, list, set)):
                if value:
                    self._keep(value, depth - 1)
                else:
                    self._empty.append(value)

    def restore(self) -> None:
        for table, tensor, hooks in self._hooks:
            if table(tensor) != hooks:
                table(tensor).clear()
                table(tensor).update(hooks)
        for container in filter(None, self._empty):
            container.clear()
        for container, content in self._filled:
            if isinstance(container, list):
                container[:] = content
            elif not _same_items(container, content):
                container.clear()
                container.update(content)


def _same_items(now: Any, then: Any) -> bool:
    if isinstance(now, set):
        return bool(now == then)
    if len(now) != len(then) or list(now) != list(then):
        return False
    return list(map(id, now.values())) == list(map(id, then.values()))


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold Ctrl-C back until the block ends, so that nothing is left half restored."""
    if threading.current_thread() is not threading.main_thread() or not callable(
        handler := signal.getsignal(signal.SIGINT)
    ):
        yield
        return
    pending: list[Any] = []
    signal.signal(signal.SIGINT, lambda *args: pending.append(args))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    if pending:
        handler(*pending[0])


class Saved:
    """The state at the start of a `preserved` block."""

    def __init__(self, found: Reach) -> None:
        self.found = found
        self.snapshot = Snapshot(found)
        self.random = RandomState(found.generators)

    def rewind(self) -> None:
        """Let the next run of user code start from the same attributes as the first."""
        self.snapshot.restore()
        self.bypass_ddp()

    def bypass_ddp(self) -> None:
        for module in self.found.modules:
            if isinstance(module, DistributedDataParallel):
                # Its reducer would wait for a backward pass, and for the other ranks.
                vars(module)["forward"] = module.module


@contextmanager
def preserved(found: Reach) -> Iterator[Saved]:
    """Run user code with gradients on, then undo what it did to everything but tensors' values."""
    saved = Saved(found)
    switches = [(get, put, get()) for get, put in _SWITCHES]
    try:
        with torch.inference_mode(False), torch.enable_grad():
            saved.bypass_ddp()
            yield saved
    finally:
        with uninterrupted():
            saved.snapshot.restore()
            saved.random.restore()
            for get, put, value in switches:
                if get() != value:
                    put(value)


@contextmanager
def eager() -> Iterator[None]:
    """Bypass `torch.compile`: tracing under a transform or a mode spoils its cache."""
    with ExitStack() as stack:
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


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
