"""Keeps a backward pass from adding to the `.grad` of tensors with `retain_grad()`.

No node tells which tensors those are. But the engine does that work just before a node runs, with
one `clone` or `add` that no Python code has asked for. A dispatch mode is on for only that moment.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.autograd.graph import Node

from funcgrad.pytorch.autograd import called_by_autograd_engine
from funcgrad.pytorch.modes import TorchDispatchMode, drop_dispatch_mode

_aten = torch.ops.aten


class RetainsGrad(BaseException):
    """A batched pass has met such a tensor, and was stopped before it wrote to `.grad`."""


class Shield(TorchDispatchMode):
    """Enter it for each backward call, inside `shielding`."""

    def __init__(self) -> None:
        super().__init__()
        self.batched = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or the first op would import the compiler, in a frame of its own.

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        keeps = op in (_aten.clone.default, _aten.add.Tensor)
        if not (keeps and called_by_autograd_engine(sys._getframe().f_back)):
            return op(*args, **(kwargs or {}))
        if self.batched:
            raise RetainsGrad
        # The result becomes `.grad`: None as before, or the tensor that it already holds.
        return None if op is _aten.clone.default else args[0]


@contextmanager
def shielding(nodes: Iterable[Node]) -> Iterator[Shield]:
    shield, handles = Shield(), []
    drop = partial(drop_dispatch_mode, shield)
    try:
        for node in nodes:
            handles.append(node.register_prehook(drop))
        yield shield
    finally:
        for handle in handles:
            handle.remove()
