"""The barest hand-written per-sample gradients, to show where the limit is.

Module hooks keep each layer's input and its output's gradient. Nothing is checked or protected, so
this is right only for models like the workloads: no tied weights, and samples that never mix.
"""

import copy

import torch
import torch.nn.functional as F
from torch import nn

LAYERS = (nn.Linear, nn.Conv2d, nn.Embedding, nn.LayerNorm, nn.GroupNorm)


class Hooks:
    def __init__(self, model, loss_fn):
        self.model, self.loss_fn, self.calls = copy.deepcopy(model), loss_fn, []
        for module in self.model.modules():
            if isinstance(module, LAYERS):
                module.register_forward_hook(lambda *call: self.calls.append(call))

    def taps(self, batch):
        """Each layer, its input and its output's gradient. No weight gradient is computed."""
        loss = self.loss_fn(self.model, batch)
        calls, self.calls = self.calls, []
        grads = torch.autograd.grad(loss, [out for _, _, out in calls])
        return [(m, args[0].detach(), g) for (m, args, _), g in zip(calls, grads, strict=True)]

    def parts(self, batch):
        """By parameter: its rows, or the two factors whose product they are."""
        found = {}
        for layer, x, grad in self.taps(batch):
            found[layer.weight] = weight_part(layer, x, grad)
            if getattr(layer, "bias", None) is not None:
                found[layer.bias] = summed(layer, grad)
        return {parameter: found[parameter] for parameter in self.model.parameters()}

    def rows(self, batch):
        return [formed(part, p).view(-1, *p.shape) for p, part in self.parts(batch).items()]

    def norms(self, batch):
        return sum(map(squares, self.parts(batch).values())).sqrt()

    def clipped_sum(self, batch, max_norm):
        parts = self.parts(batch)
        scales = (max_norm / sum(map(squares, parts.values())).sqrt()).clamp(max=1)
        return [weighted(part, scales, p).view(p.shape) for p, part in parts.items()]


def by_position(tensor):
    return tensor.reshape(len(tensor), -1, tensor.shape[-1])


def summed(layer, grad):
    if isinstance(layer, (nn.Conv2d, nn.GroupNorm)):
        return grad.sum((2, 3))
    return grad if grad.ndim == 2 else by_position(grad).sum(1)


def weight_part(layer, x, grad):
    if isinstance(layer, nn.LayerNorm):
        return summed(layer, F.layer_norm(x, layer.normalized_shape) * grad)
    if isinstance(layer, nn.GroupNorm):
        return summed(layer, F.group_norm(x, layer.num_groups) * grad)
    if isinstance(layer, nn.Embedding):
        return x, grad
    if isinstance(layer, nn.Linear):
        left, right = by_position(grad), by_position(x)
    else:
        (size, _), (stride, _), (padding, _) = layer.kernel_size, layer.stride, layer.padding
        patches = F.pad(x, [padding] * 4).unfold(2, size, stride).unfold(3, size, stride)
        left = grad.flatten(2).mT
        right = patches.permute(0, 1, 4, 5, 2, 3).reshape(len(x), -1, left.shape[1]).mT
    (positions, a), b = left.shape[1:], right.shape[2]
    return (left, right) if positions * (a + b) < a * b else (left.mT @ right).flatten(1)


def formed(part, parameter):
    if torch.is_tensor(part):
        return part
    left, right = part
    if left.is_floating_point():
        return left.mT * right if left.shape[1] == 1 else left.mT @ right
    rows = right.new_zeros(len(left), *parameter.shape)
    return rows.scatter_add_(1, left[..., None].expand_as(right), right)


def squares(part):
    if torch.is_tensor(part):
        return torch.linalg.vector_norm(part, dim=1).square()
    left, right = part
    if not left.is_floating_point():
        return ((left[:, :, None] == left[:, None]) * (right @ right.mT)).sum((1, 2))
    if left.shape[1] == 1:
        return squares(left[:, 0]) * squares(right[:, 0])
    return ((left @ left.mT) * (right @ right.mT)).sum((1, 2))


def weighted(part, scales, parameter):
    if torch.is_tensor(part):
        return scales @ part
    left, right = part
    if left.is_floating_point():
        return (left * scales[:, None, None]).flatten(0, 1).T @ right.flatten(0, 1)
    scaled = (right * scales[:, None, None]).flatten(0, 1)
    return torch.zeros_like(parameter).index_add_(0, left.flatten(), scaled)
