"""Walks over an autograd graph."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge

BACKWARDS = {torch.autograd.grad, torch.autograd.backward, Tensor.backward}


def nodes_under(roots: Iterable[Node | None]) -> list[Node]:
    found = dict.fromkeys(root for root in roots if root is not None)
    stack = list(found)
    while stack:
        for child, _ in stack.pop().next_functions:
            if child is not None and child not in found:
                found[child] = None
                stack.append(child)
    return list(found)


def nodes_of(*tensors: Tensor) -> list[Node]:
    return nodes_under(t.grad_fn or get_gradient_edge(t).node for t in tensors if t.requires_grad)


def leaves_of(nodes: Iterable[Node]) -> dict[int, Tensor]:
    """The tensors whose `.grad` a backward pass over `nodes` would write, by id."""
    return {id(node.variable): node.variable for node in nodes if hasattr(node, "variable")}


def metadata(node: Any) -> dict[Any, Any]:
    """Lives as long as the node does. PyTorch annotates it as a method, which it is not."""
    table: dict[Any, Any] = node.metadata
    return table
