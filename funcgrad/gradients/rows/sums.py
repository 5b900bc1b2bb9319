"""A weighted sum over the samples, straight from one term's factors."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv1d_weight, conv2d_weight, conv3d_weight

from funcgrad.gradients.rows.factors import Convolution, Lookup, Term, by_expert


def add_weighted_sum(
    total: Tensor | None, term: Term, weights: Tensor, shape: torch.Size
) -> Tensor:
    """`total`, which it may overwrite, plus the sum. All is computed in the dtype of `weights`."""
    left, right = term.left, term.right.to(weights.dtype)
    if isinstance(term.kind, Lookup):
        total = weights.new_zeros(shape) if total is None else total
        return total.index_add_(0, left.flatten(), _scaled(right, weights).flatten(0, 1))
    left = left.to(weights.dtype)
    if left.numel() <= right.numel():
        left = _scaled(left, weights)
    else:
        right = _scaled(right, weights)
    if isinstance(term.kind, Convolution) and len(left) * term.positions * term.groups <= shape[0]:
        # The patches are smaller than the weight, which PyTorch's own kernel would reorder.
        matrices = Term(term.kind, left, right).matrices()
        grads, patches = (matrix.transpose(0, 1).flatten(1, 2) for matrix in matrices)
        part = (grads.mT @ patches).view(shape)
    elif isinstance(term.kind, Convolution):
        part = _convolution(left.flatten(0, 1), right.flatten(0, 1), term.kind, shape)
    elif term.route is not None:
        part = _routed(left.flatten(0, 1), right.flatten(0, 1), term.route.flatten(), shape)
    elif total is not None:
        return total.addmm_(left.flatten(0, 1).T, right.flatten(0, 1))
    else:
        part = left.flatten(0, 1).T @ right.flatten(0, 1)
    return part if total is None else total.add_(part)


def _scaled(factor: Tensor, weights: Tensor) -> Tensor:
    return factor * weights.view(-1, *[1] * (factor.ndim - 1))


def _convolution(grad: Tensor, images: Tensor, conv: Convolution, shape: torch.Size) -> Tensor:
    """PyTorch's own kernel, which unfolds no patches."""
    padding = [before for before, _ in conv.padding]
    uneven = [side for before, after in reversed(conv.padding) for side in (0, after - before)]
    if any(uneven):
        images = F.pad(images, uneven)
    kernels: list[Callable[..., Tensor]] = [conv1d_weight, conv2d_weight, conv3d_weight]
    options = conv.stride, padding, conv.dilation, conv.groups
    return kernels[len(conv.kernel) - 1](images, shape, grad, *options).contiguous()


def _routed(left: Tensor, right: Tensor, route: Tensor, shape: torch.Size) -> Tensor:
    order, counts = by_expert(route, shape[0])
    total = left.new_empty(shape)
    for matrix, positions in zip(total, order.split(counts), strict=False):
        torch.mm(left.index_select(0, positions).T, right.index_select(0, positions), out=matrix)
    return total
