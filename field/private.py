"""Opacus's per-sample gradients against funcgrad's, each sample's with a weight of its own."""

import copy
from functools import partial

import torch
from opacus import GradSampleModule
from torch import nn

import funcgrad

SAMPLES = 4


def _numbers(*shape):
    return lambda: torch.randn(SAMPLES, *shape)


def _ids():
    return torch.randint(5, (SAMPLES, 6))


_LAYERS = {
    "Linear": (partial(nn.Linear, 5, 3), _numbers(2, 5)),
    "Conv1d": (partial(nn.Conv1d, 2, 4, 3, stride=2, dilation=2), _numbers(2, 9)),
    "Conv2d": (partial(nn.Conv2d, 2, 4, 3, padding=1, groups=2), _numbers(2, 5, 5)),
    "Conv2d, same padding": (partial(nn.Conv2d, 2, 4, 2, padding="same"), _numbers(2, 5, 5)),
    "Conv2d, reflect padding": (
        partial(nn.Conv2d, 2, 4, 3, padding=1, padding_mode="reflect"),
        _numbers(2, 5, 5),
    ),
    "Conv3d": (partial(nn.Conv3d, 2, 3, 2), _numbers(2, 3, 3, 3)),
    "Embedding": (partial(nn.Embedding, 5, 3), _ids),
    "Embedding, padding_idx": (partial(nn.Embedding, 5, 3, padding_idx=0), _ids),
    "LayerNorm": (partial(nn.LayerNorm, 5), _numbers(2, 5)),
    "RMSNorm": (partial(nn.RMSNorm, 5), _numbers(2, 5)),
    "GroupNorm": (partial(nn.GroupNorm, 2, 4), _numbers(4, 5)),
    "InstanceNorm1d": (partial(nn.InstanceNorm1d, 4, affine=True), _numbers(4, 5)),
}


def _loss(model, x):
    return (model(x) + 1).sin().sum()


def _mixed(model, rows):
    weights = torch.arange(1.0, SAMPLES + 1)
    for parameter, own in zip(model.parameters(), rows, strict=True):
        parameter.grad = torch.einsum("n,n...->...", weights, own)


def _with_funcgrad(model, x):
    grads = funcgrad.per_sample_grads(model, _loss, x)
    _mixed(model, [grads[name] for name, _ in model.named_parameters()])


def _with_opacus(model, x):
    wrapped = GradSampleModule(copy.deepcopy(model), loss_reduction="sum")
    _loss(wrapped, x).backward()
    _mixed(model, [parameter.grad_sample for parameter in wrapped.parameters()])


def _check(layer, inputs):
    torch.manual_seed(0)
    return funcgrad.compare(layer(), _with_funcgrad, _with_opacus, inputs())


def cases():
    for name, (layer, inputs) in _LAYERS.items():
        yield f"Opacus: {name}", partial(_check, layer, inputs)
