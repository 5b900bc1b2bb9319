"""Splits a loss that is a weighted sum into its terms, by reading its graph."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge

from funcgrad.pytorch.private import output_shapes

_MAX_TERMS = 64
_SUMS = ("AddBackward", "SubBackward", "NegBackward", "StackBackward")
_SCALINGS = ("MulBackward", "DivBackward")
_REDUCTIONS = ("SumBackward", "MeanBackward")


def _parts(node: Node) -> list[tuple[Any, int]] | None:
    """The scalars of which `node` is a linear combination, or None if it is a term itself."""
    edges = [edge for edge in node.next_functions if edge[0] is not None]
    name = node.name()
    if name.startswith(_REDUCTIONS) and edges[0][0].name().startswith("StackBackward"):  # type: ignore[union-attr]
        return _parts(edges[0][0])  # type: ignore[arg-type]
    scaling = name.startswith(_SCALINGS) and len(edges) == 1
    if (scaling or name.startswith(_SUMS)) and all(not output_shapes(n)[i] for n, i in edges):
        return list(edges)
    return None


def terms_of(
    loss: Tensor, params: Mapping[str, Tensor]
) -> Iterator[tuple[Node, dict[str, Tensor | None]]]:
    """Each term's node, and what it adds to the gradient of `loss`. The graph is kept."""
    root = get_gradient_edge(loss)
    stack, seen, terms = [(root.node, root.output_nr)], set(), []
    while stack:
        edge = stack.pop()
        if edge not in seen:
            seen.add(edge)
            if (parts := _parts(edge[0])) is None:
                terms.append(GradientEdge(*edge))
            else:
                stack.extend(reversed(parts))
    if len(terms) > _MAX_TERMS:
        return
    live = {name: p for name, p in params.items() if p.requires_grad}
    weights = torch.autograd.grad(loss, terms, retain_graph=True)
    for term, weight in zip(terms, weights, strict=True):
        grads = torch.autograd.grad(
            [term], list(live.values()), [weight], retain_graph=True, allow_unused=True
        )
        yield term.node, dict(zip(live, grads, strict=True))
