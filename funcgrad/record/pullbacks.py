"""Extra backward passes over a graph that the real pass has kept: by term, and from one entry.

They run after the real pass, and use `autograd.grad`, so `.grad` stays as that pass left it.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node

from funcgrad.pytorch.autograd import custom_function, sequence_number
from funcgrad.pytorch.dtensor import local_tensor
from funcgrad.pytorch.graph import nodes_under
from funcgrad.pytorch.where import Where
from funcgrad.record.forward_log import ForwardLog
from funcgrad.record.loss_terms import FoundTerm, inputs_of, op_of, shape_of
from funcgrad.runs.events import Coupling, Sketch
from funcgrad.runs.measure import sketch

_WIDTH = 16381
"""A prime. Such a sketch keeps inner products to about 1%, and a smaller model whole."""
_MOST_PASSES = 8
_HARMLESS = re.compile(r"DDPSink$|GeneratedBackwardFor")
"""The second is how a custom op gets its backward."""
_FRAMEWORKS = ("torch.", "deepspeed.", "megatron.", "fairscale.")


def can_run_again(nodes: Iterable[Node]) -> bool:
    """Not with checkpoints that re-enter, compiled code, sharding or modules' backward hooks."""
    functions = {custom_function(node) for node in nodes} - {None}
    paths = (f"{own.__module__}.{own.__name__}" for own in functions if own is not None)
    return not any(path.startswith(_FRAMEWORKS) and not _HARMLESS.search(path) for path in paths)


class JointSketch:
    """One sketch of the gradients of many leaves, each of which starts at a place of its own."""

    def __init__(self, starts: Mapping[int, int]) -> None:
        """By the leaves' ids."""
        self._starts = starts
        self._total = torch.zeros(_WIDTH, dtype=torch.float64, device="cpu")

    def add(self, leaf: Tensor, grad: Tensor | None) -> None:
        if grad is not None and id(leaf) in self._starts:
            own = sketch(local_tensor(grad), width=_WIDTH)
            places = torch.arange(len(own), device="cpu") + self._starts[id(leaf)]
            self._total.index_add_(0, places % len(self._total), own)

    def result(self) -> Sketch:
        return tuple(self._total.tolist())


def groups_of(
    terms: Sequence[FoundTerm], where_of: Callable[[Node], Where]
) -> list[tuple[int, ...]]:
    """The places of the terms that share a pass: each alone, or if they are many, by line.

    Empty if one term is computed from another, whose gradient would then count twice.
    """
    below = set(nodes_under(child for term in terms for child, _ in inputs_of(term.node)))
    if any(term.node in below for term in terms):
        return []
    groups: dict[object, list[int]] = {}
    for i, term in enumerate(terms):
        key = i if len(terms) <= _MOST_PASSES else (where_of(term.node), op_of(term.node))
        groups.setdefault(key, []).append(i)
    return [tuple(own) for own in groups.values()] if len(groups) <= _MOST_PASSES else []


def gradient_of(
    terms: Sequence[FoundTerm], leaves: Sequence[Tensor], starts: Mapping[int, int]
) -> Sketch:
    arrived = [(term, term.arrived) for term in terms if term.arrived is not None]
    edges = [GradientEdge(term.node, term.index) for term, _ in arrived]
    weights = [weight for _, weight in arrived]
    total = JointSketch(starts)
    if not arrived:
        return total.result()
    grads = torch.autograd.grad(edges, leaves, weights, retain_graph=True, allow_unused=True)
    for leaf, grad in zip(leaves, grads, strict=True):
        total.add(leaf, grad)
    return total.result()


def coupling(term: FoundTerm, nodes: Sequence[Node], forward: ForwardLog) -> Coupling | None:
    """Pull one entry of a term back to the first activations, and count the samples it reaches."""
    level, shape = term.levels[-1], forward.call_of(term.node).shape
    firsts = [node for node in nodes if sequence_number(node) in forward.first_activations]
    shapes = [own.shape for own in term.levels]
    if not firsts or not shape or shape[0] < 2 or any(not s or s[0] < 2 for s in shapes):
        return None
    entry = level.like.new_zeros(shape_of(level.edge))
    entry.view(-1)[level.heaviest] = 1

    def pull() -> Sequence[Tensor | None]:
        edges = [GradientEdge(node, 0) for node in firsts]
        start = [GradientEdge(*level.edge)]
        return torch.autograd.grad(start, edges, [entry], retain_graph=True, allow_unused=True)

    reached = max((_samples_reached(grad, shape) for grad in pull()), default=0)
    if reached < 2:
        return Coupling(reached, shape[0]) if reached else None
    spreading: list[Node] = []
    with ExitStack() as hooks:
        for node in nodes:
            hooks.enter_context(node.register_hook(partial(_note_spread, node, shape, spreading)))
        pull()
    if not spreading:
        return Coupling(reached, shape[0], "", forward.where_of(term.node))
    return Coupling(reached, shape[0], op_of(spreading[0]), forward.where_of(spreading[0]))


def _note_spread(
    node: Node,
    shape: tuple[int, ...],
    found: list[Node],
    sent: Sequence[Tensor | None],
    received: Sequence[Tensor | None],
) -> None:
    if found or any(_samples_reached(grad, shape) > 1 for grad in received):
        return
    given = [grad for grad in sent if grad is not None]
    # A matrix product's second factor holds the samples in its columns.
    columns = [grad.T for grad in given[1:] if grad.ndim == 2 and op_of(node) == "mm"]
    if any(_samples_reached(grad, shape) > 1 for grad in [*given, *columns]):
        found.append(node)


def _samples_reached(grad: Tensor | None, shape: tuple[int, ...]) -> int:
    """`shape` is that of the model's input. The fewest samples in any layout that it allows.

    The rows may be samples, or their tokens one sample after another. In an input with time first,
    the samples are in the second dimension.
    """
    if grad is None or grad.layout != torch.strided or grad.is_nested or not grad.ndim:
        return 0
    touched = local_tensor(grad).nan_to_num() != 0
    if not touched.numel() or len(touched) % shape[0]:
        return 0
    counts = [int(touched.reshape(shape[0], -1).any(1).sum())]
    if touched.ndim > 2 and touched.shape[:2] == shape[:2] and (shape[1] > 1 or touched.ndim == 3):
        counts.append(int(touched.transpose(0, 1).flatten(1).any(1).sum()))
    if shape[1:] and len(touched) == shape[0] * shape[1]:
        counts.append(int(touched.reshape(*shape[:2], -1).any(2).any(0).sum()))
    return 1 if min(counts) == 1 else counts[0]
