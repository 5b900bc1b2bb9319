"""allclose says that one backward pass a sample differs from one for the sum. Is it a bug?"""

import torch
from torch import nn

import funcgrad


def losses(model, images):
    return model(images).sum((1, 2, 3))


def main():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 10, 3), nn.Conv2d(10, 2, 3))
    images = torch.randn(2, 3, 10, 10)

    params = list(model.parameters())
    joint = torch.autograd.grad(losses(model, images).sum(), params)
    parts = [torch.autograd.grad(loss, params, retain_graph=True) for loss in losses(model, images)]
    close = all(torch.allclose(whole, a + b) for whole, a, b in zip(joint, *parts, strict=True))

    report = funcgrad.check_sum(model, losses, images)
    print(f"torch.allclose: {close}", report, sep="\n\n")
    return close, report


if __name__ == "__main__":
    main()
