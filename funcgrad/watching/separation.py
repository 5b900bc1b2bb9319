"""Establishes that samples do not mix in a backward pass, and where they are in each layer.

Beside the real gradient, each node is also given the gradient of some samples' losses alone. If
the samples are independent, then that equals the real one in their rows, and is zero in all others.
This costs one backward pass, keeps no graph, and runs no hook and no `autograd.Function`, so it
also serves under FSDP and checkpoints. `watching.passes` does it once for each kind of graph.
"""

from __future__ import annotations

import random
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from funcgrad.pytorch.saved import output_dtype
from funcgrad.pytorch.training import is_python_node
from funcgrad.record.loss_terms import op_of, shape_of
from funcgrad.runs.measure import distance, unit_roundoff
from funcgrad.watching.taps import Layout, LeftOut

Grads = Sequence[Tensor | None]
PASSES_ON = {"_DDPSink", "RegisterPostBackwardFunction", "BackwardHookFunction"}
"""PyTorch's own Functions whose backward returns what it gets."""
REENTERS = "CheckpointFunction"
MIXED = (
    "a sample's loss depends on other samples, as with a contrastive loss, or the samples' rows "
    "cannot be told apart, as after sorting or selecting tokens"
)


class Separation:
    def __init__(self, n: int) -> None:
        self.is_conclusive = True
        """False if a gradient was zero or not finite, which hides what happens to it."""
        self._n = n
        # Irregular, so that no other order of the rows looks the same.
        self._chosen = random.Random(n).sample(range(n), n // 2)
        self._partial: dict[tuple[Node, int], Tensor] = {}

    def begin_at(self, node: Node, sent: Grads) -> None:
        """`sent` has the samples one after another, as the entries of a loss do."""
        layout = Layout(self._n)
        if not all(grad is None or layout.fits(grad) for grad in sent):
            raise LeftOut(MIXED)
        self._send(
            node, [None if grad is None else self._only_chosen(grad, layout) for grad in sent]
        )

    def begin_inner(self, node: Node, index: int, grad: Tensor) -> None:
        """At a root of a reentrant checkpoint's graph, where `follow` has checked the gradient."""
        if not Layout(self._n).fits(grad):
            raise LeftOut(MIXED)
        self._add(node, index, self._only_chosen(grad, Layout(self._n)))

    def layout_at(self, node: Node, grad: Tensor, features: int, index: int = 0) -> Layout:
        partial = self._partial.get((node, index))
        if partial is None:
            partial = torch.zeros_like(grad)
        size = distance(grad)
        if not 0 < size < float("inf"):
            self.is_conclusive = False
        if not size < float("inf"):
            raise LeftOut("the gradient is not finite")
        # The same kernels compute both from the same rows. Only their order of adding may vary.
        allowed = max(1e-4, 2 * unit_roundoff(grad.dtype)) * size
        for layout in (Layout(self._n), Layout(self._n, is_time_first=True)):
            if layout.fits(grad, features):
                expected = self._only_chosen(grad, layout, features)
                if distance(partial, expected) <= allowed:
                    return layout
        raise LeftOut(MIXED)

    def end_at(self, node: Node, received: Grads) -> None:
        """At either border of a reentrant checkpoint, beyond which the pass begins anew."""
        for index, grad in enumerate(received):
            if grad is not None and self.layout_at(node, grad, 0, index).is_time_first:
                raise LeftOut(MIXED)

    def follow(self, node: Any, sent: Grads, received: Grads) -> None:
        """The node has just run."""
        if is_python_node(node) and op_of(node) == REENTERS:
            self.end_at(node, received)
            self.begin_at(node, sent)
        partials = [self._partial.pop((node, index), None) for index in range(len(received))]
        if all(partial is None for partial in partials):
            return
        if not is_python_node(node):
            results = node(*partials)
            self._send(node, results if isinstance(results, tuple) else [results])
        elif op_of(node) in PASSES_ON:
            self._send(node, partials)

    def _only_chosen(self, grad: Tensor, layout: Layout, features: int = 0) -> Tensor:
        result = torch.zeros(grad.shape, dtype=grad.dtype, device=grad.device)
        layout.split(result, features)[self._chosen] = layout.split(grad, features)[self._chosen]
        return result

    def _send(self, node: Node, grads: Grads) -> None:
        for (child, index), grad in zip(node.next_functions, grads, strict=False):
            is_weight = isinstance(getattr(child, "variable", None), nn.Parameter)
            if child is not None and grad is not None and not is_weight:
                self._add(child, index, grad.sum_to_size(shape_of((child, index))))

    def _add(self, node: Node, index: int, grad: Tensor) -> None:
        grad = grad.to(output_dtype(node, index))
        earlier = self._partial.get((node, index))
        self._partial[node, index] = grad if earlier is None else earlier + grad
