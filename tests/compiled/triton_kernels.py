"""RMSNorm and cross-entropy as libraries write them. `factor` plants an error in backward."""

import torch
import triton
import triton.language as tl

EPSILON = 1e-6


@triton.jit
def _norm_forward(X, W, Y, Scale, width, epsilon, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    inside = columns < width
    x = tl.load(X + row * width + columns, inside, 0).to(tl.float32)
    weight = tl.load(W + columns, inside, 0).to(tl.float32)
    scale = 1 / tl.sqrt(tl.sum(x * x, 0) / width + epsilon)
    tl.store(Scale + row, scale)
    tl.store(Y + row * width + columns, x * scale * weight, inside)


@triton.jit
def _norm_backward(G, X, W, Scale, ToX, ToW, width, factor, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    inside, places = columns < width, row * width + columns
    scale, grad = tl.load(Scale + row), tl.load(G + places, inside, 0).to(tl.float32)
    unit = tl.load(X + places, inside, 0).to(tl.float32) * scale
    weighted = grad * tl.load(W + columns, inside, 0).to(tl.float32)
    to_x = (weighted - unit * tl.sum(weighted * unit, 0) / width) * scale
    tl.store(ToX + places, to_x * factor, inside)
    tl.atomic_add(ToW + columns, grad * unit, inside)


class RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, factor=1.0):
        x = x.contiguous()
        y, scale = torch.empty_like(x), x.new_empty(len(x), dtype=torch.float32)
        block = triton.next_power_of_2(x.shape[1])
        _norm_forward[(len(x),)](x, weight, y, scale, x.shape[1], EPSILON, block)
        ctx.save_for_backward(x, weight, scale)
        ctx.factor, ctx.block = factor, block
        return y

    @staticmethod
    def backward(ctx, grad):
        x, weight, scale = ctx.saved_tensors
        to_x, to_weight = torch.empty_like(x), torch.zeros_like(weight, dtype=torch.float32)
        tensors = grad.contiguous(), x, weight, scale, to_x, to_weight
        _norm_backward[(len(x),)](*tensors, x.shape[1], ctx.factor, ctx.block)
        return to_x, to_weight.to(weight.dtype), None


@triton.jit
def _cross_entropy(Scores, Labels, Losses, width, factor, BLOCK: tl.constexpr):
    """Writes the gradient over the scores."""
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    inside, places = columns < width, row * width + columns
    scores = tl.load(Scores + places, inside, -float("inf")).to(tl.float32)
    scores -= tl.max(scores, 0)
    total, hit = tl.sum(tl.exp(scores), 0), columns == tl.load(Labels + row)
    tl.store(Losses + row, tl.log(total) - tl.sum(tl.where(hit, scores, 0), 0))
    tl.store(Scores + places, (tl.exp(scores) / total - tl.where(hit, 1.0, 0.0)) * factor, inside)


class CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, scores, labels, factor=1.0):
        (rows, width), grad = scores.shape, scores.clone(memory_format=torch.contiguous_format)
        losses = scores.new_empty(rows, dtype=torch.float32)
        block = triton.next_power_of_2(width)
        _cross_entropy[(rows,)](grad, labels, losses, width, factor / rows, block)
        ctx.save_for_backward(grad)
        return losses.mean()

    @staticmethod
    def backward(ctx, grad):
        return ctx.saved_tensors[0] * grad, None, None
