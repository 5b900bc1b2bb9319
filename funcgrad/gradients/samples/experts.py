"""The grouped matrix product of a mixture of experts, for which `vmap` has no rule.

Each sample sends its own tokens to each expert. The rule pools all samples' tokens, so that each
expert still multiplies once.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from funcgrad.gradients.engine import unsupported
from funcgrad.gradients.rows.base import without_autocast
from funcgrad.gradients.rows.factors import by_expert


class _RoutedProduct(torch.autograd.Function):
    """Row t of the result is `x[t] @ stack[route[t]]`, or zero if there is no such expert."""

    @staticmethod
    def forward(x: Tensor, stack: Tensor, route: Tensor, anchor: Tensor | None) -> Tensor:
        order, counts = by_expert(route, len(stack))
        *groups, unrouted = order.split(counts)
        out = x.new_empty(len(x), stack.shape[2]).index_fill_(0, unrouted, 0)
        with without_autocast(x.device):
            for matrix, rows in zip(stack, groups, strict=True):
                out.index_copy_(0, rows, x.index_select(0, rows) @ matrix)
        return out

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(inputs[1], inputs[2])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        stack, route = ctx.saved_tensors
        if not ctx.needs_input_grad[0]:
            return None, None, None, None
        return routed_product(grad, stack.mT, route), None, None, None

    @staticmethod
    def vmap(
        info: Any, dims: tuple[int | None, ...], x: Tensor, stack: Tensor, route: Tensor, _: Any
    ) -> tuple[Tensor, int]:
        def pooled(tensor: Tensor, dim: int | None) -> Tensor:
            if dim is None:
                return tensor.expand(info.batch_size, *tensor.shape).flatten(0, 1)
            return tensor.movedim(dim, 0).flatten(0, 1)

        if dims[1] is not None:
            raise unsupported("the experts' weights differ from sample to sample")
        out = routed_product(pooled(x, dims[0]), stack, pooled(route, dims[2]))
        return out.view(info.batch_size, len(out) // info.batch_size, out.shape[1]), 0


def routed_product(x: Tensor, stack: Tensor, route: Tensor, anchor: Tensor | None = None) -> Tensor:
    """`stack` gets no gradient. The result requires grad if `x` or `anchor` does."""
    out: Tensor = _RoutedProduct.apply(x, stack, route, anchor)  # type: ignore[no-untyped-call]
    return out


def routes(
    x: Tensor, stack: Tensor, offs: Tensor | None = None, bias: Any = None, out_dtype: Any = None
) -> Tensor | None:
    """Each row's expert, if this is a product of sorted rows with a stack of matrices."""
    plain = offs is not None and bias is None and out_dtype in (None, x.dtype)
    if offs is None or not plain or (x.ndim, stack.ndim) != (2, 3):
        return None
    return (torch.arange(len(x), device=x.device)[:, None] >= offs).sum(1)


def grouped_mm(x: Tensor, stack: Tensor, *rest: Any, **named: Any) -> Tensor:
    """For experts whose gradient is not wanted. `Taps` handles the others."""
    route = routes(x, stack, *rest, **named)
    if route is None or (stack.requires_grad and torch.is_grad_enabled()):
        raise unsupported("vmap has no rule for this form of grouped_mm")
    return routed_product(x, stack, route)
