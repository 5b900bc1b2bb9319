"""One ordinary backward pass that leaves the graph, and every `.grad`, as it found them."""

from __future__ import annotations

import gc
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from funcgrad.pytorch.graph import leaves_of, nodes_of
from funcgrad.pytorch.private import accumulate_hooks, custom_function


def reentrant_function(nodes: Iterable[Node], params: Iterable[Tensor]) -> str | None:
    """The name of a function that may run a backward pass of its own, as checkpoints do.

    `autograd.grad` raises on those, or silently misses the parameters that they hide.
    """
    nodes = list(nodes)
    names = [function.__name__ for node in nodes if (function := custom_function(node))]
    checkpoints = [name for name in names if "checkpoint" in name.lower()]
    if checkpoints or not names:
        return next(iter(checkpoints), None)
    leaves = leaves_of(nodes)
    return None if all(id(p) in leaves for p in params) else names[0]


@contextmanager
def muted(hook_tables: Iterable[dict[int, Any]]) -> Iterator[None]:
    with ExitStack() as undo:
        for hooks in filter(None, hook_tables):
            undo.callback(hooks.update, hooks.copy())
            hooks.clear()
        yield


@contextmanager
def retained_grads_kept() -> Iterator[None]:
    """Every backward pass adds to the `.grad` of a tensor with `retain_grad()`, batched ones too.

    No node tells which tensors those are, so they are looked for among all live objects.
    """
    with ExitStack() as undo:
        for tensor in gc.get_referrers(Tensor):
            if type(tensor) is Tensor and tensor.retains_grad:
                undo.callback(setattr, tensor, "grad", tensor.grad)
                tensor.grad = None
        yield


def gradient_of(
    loss: Tensor, params: Sequence[Tensor], others: Iterable[Tensor]
) -> list[Tensor | None]:
    """The gradient for `params`. `others` are further leaves whose `.grad` must not change."""
    nodes = nodes_of(loss)
    found: list[Tensor | None]
    if reentrant_function(nodes, params) is None:
        found = list(torch.autograd.grad(loss, params, retain_graph=True, allow_unused=True))
    else:
        leaves = {**leaves_of(nodes), **{id(t): t for t in (*params, *others)}}
        # Hooks that run after accumulation may step an optimizer.
        with muted(map(accumulate_hooks, leaves.values())), ExitStack() as undo:
            for leaf in leaves.values():
                undo.callback(setattr, leaf, "grad", leaf.grad)
                leaf.grad = None
            loss.backward(retain_graph=True)
            found = [p.grad for p in params]
    return [None if g is None else g.detach().to_dense() for g in found]


def write_row(rows: Iterable[Tensor], i: int, gradient: Iterable[Tensor | None]) -> None:
    for out, part in zip(rows, gradient, strict=True):
        out[i] = 0 if part is None else part
