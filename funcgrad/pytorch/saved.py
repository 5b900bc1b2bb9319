"""Reads what an autograd node has saved, from a hook that runs right after that node.

A checkpoint hands out each recomputed tensor once. So the hooks on saved tensors are made to
remember what they gave to the running node, and nothing is recomputed or loaded a second time.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from funcgrad.pytorch.autograd import running_node
from funcgrad.pytorch.registry import TorchAttribute, TorchName

_HOOKS_MADE = TorchName(
    "torch.autograd.graph.saved_tensors_hooks.__init__", needed_for="watching checkpointed layers"
)
_OUTPUTS = TorchAttribute(
    "torch._C._functions.AccumulateGrad._input_metadata", needed_for="the dtypes in a graph"
)


def output_dtype(node: Node, index: int) -> torch.dtype:
    dtype: torch.dtype = _OUTPUTS.of(node)[index].dtype
    return dtype


def saved(node: Node, name: str) -> Any:
    """An argument or a result of the node's forward op, by its name in ATen."""
    return getattr(node, f"_saved_{name}")


class Unpacked:
    def __init__(self) -> None:
        self.were_used = False
        """Whether any hook has run, as those of checkpoints and offloading do."""
        self._is_on = False
        self._last: dict[int, tuple[Node | None, dict[int, tuple[object, Tensor]]]] = {}
        """By thread: the running node, and what it has got for each packed object."""

    def patched(self) -> AbstractContextManager[None]:
        def made(
            original: Callable[..., object], hooks: object, /, pack_hook: object, unpack_hook: Any
        ) -> None:
            # The compiler builds hooks that are modules into its graphs.
            if not (torch.compiler.is_compiling() or isinstance(unpack_hook, nn.Module)):
                unpack_hook = partial(self._unpack, unpack_hook)
            original(hooks, pack_hook, unpack_hook)

        return _HOOKS_MADE.wrapped(made)

    def start(self) -> None:
        self._is_on, self.were_used = True, False

    def stop(self) -> None:
        self._is_on = False
        self._last.clear()

    def _unpack(self, unpack: Callable[[object], Tensor], packed: object) -> Tensor:
        if not self._is_on:
            return unpack(packed)
        self.were_used = True
        thread, node = threading.get_ident(), running_node()
        if thread not in self._last or self._last[thread][0] is not node:
            self._last[thread] = node, {}
        given = self._last[thread][1]
        if id(packed) not in given:
            given[id(packed)] = packed, unpack(packed)
        return given[id(packed)][1]
