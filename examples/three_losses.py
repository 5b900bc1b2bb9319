"""Three losses share one layer. How close does each summation method get to the joint gradient?"""

import torch
import torch.nn.functional as F
from torch import nn

import funcgrad


def losses(layer, batch):
    x, target = batch
    out = layer(x)
    return {
        "squared": F.mse_loss(out, target),
        "absolute": F.l1_loss(out, -target),
        "size": out.exp().mean(),
    }


def main():
    torch.manual_seed(0)
    layer, batch = nn.Linear(4, 2, bias=False), (torch.randn(64, 4), torch.randn(64, 2))
    grads = funcgrad.per_loss_grads(layer, losses, batch)
    for label, gradient in zip(grads.labels, grads["weight"], strict=True):
        print(f"{label}:\n{gradient}\n")
    report = funcgrad.check_sum(layer, losses, batch)
    print(report)
    return report


if __name__ == "__main__":
    main()
