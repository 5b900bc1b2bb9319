"""The sum of Opacus's per-sample gradients, against autograd's gradient of the summed loss."""

import copy

import torch
from opacus import GradSampleModule
from torch import nn

from field.findings.gaps import show


def gradients(layer, x):
    private = copy.deepcopy(layer)
    GradSampleModule(private, loss_reduction="sum")(x).sin().sum().backward()
    layer(x).sin().sum().backward()
    return private.weight.grad_sample.sum(0), layer.weight.grad


if __name__ == "__main__":
    torch.manual_seed(0)
    ids, images = torch.randint(5, (4, 6)), torch.randn(4, 2, 5, 5)
    show("Embedding, the control", *gradients(nn.Embedding(5, 3), ids), differs=False)
    show("padding_idx", *gradients(nn.Embedding(5, 3, padding_idx=0), ids))
    for mode in ("zeros", "reflect"):
        layer = nn.Conv2d(2, 4, 3, padding=1, padding_mode=mode)
        show(f"padding_mode={mode!r}", *gradients(layer, images), differs=mode != "zeros")
