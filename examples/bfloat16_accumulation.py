"""Why is a bfloat16 gradient worse over 512 micro-batches than over one batch, and what cures it?

A bfloat16 has 8 significant bits. Once `.grad` is a few hundred times larger than one micro-batch's
gradient, adding that gradient changes nothing. An Accumulator keeps the sum in a wider state.
"""

import copy

import torch
import torch.nn.functional as F
from torch import nn

import funcgrad

MICRO_BATCHES = 512


def gradient(model, x, y, micro_batches, accumulator=None):
    model.zero_grad()
    for inputs, labels in zip(x.chunk(micro_batches), y.chunk(micro_batches), strict=True):
        (F.cross_entropy(model(inputs), labels) / micro_batches).backward()
        if accumulator is not None:
            accumulator.add()
    if accumulator is not None:
        accumulator.finish()
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()]).double()


def main():
    torch.manual_seed(0)
    model = nn.Linear(8, 6).bfloat16()
    x = (torch.randn(2048, 8) + 1).bfloat16()
    # One class dominates, so the micro-batches agree and their sum keeps growing.
    y = torch.multinomial(torch.tensor([20.0, 4, 2, 1, 1, 1]), len(x), replacement=True)

    true = gradient(copy.deepcopy(model).double(), x.double(), y, 1)
    routes = {
        "one batch": gradient(model, x, y, 1),
        f"{MICRO_BATCHES} micro-batches, added into .grad": gradient(model, x, y, MICRO_BATCHES),
        f"{MICRO_BATCHES} micro-batches, with an Accumulator": gradient(
            model, x, y, MICRO_BATCHES, funcgrad.Accumulator(model)
        ),
    }
    errors = {name: ((grad - true).norm() / true.norm()).item() for name, grad in routes.items()}
    print("Error of the bfloat16 gradient, against float64:")
    for name, error in errors.items():
        print(f"  {name:<40}{error:6.2%}")
    return errors


if __name__ == "__main__":
    main()
