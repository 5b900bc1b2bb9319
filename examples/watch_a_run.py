"""One target in 6,400 was stored in the wrong unit. The watch names its step and its sample."""

import tempfile

import torch
import torch.nn.functional as F
from torch import nn

import funcgrad


def main(folder=None):
    torch.manual_seed(0)
    inputs = torch.randn(200, 32, 8)
    targets = inputs[..., :1].sin() + 0.1 * torch.randn(200, 32, 1)
    targets[136, 11] *= 1000
    model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    folder = folder or tempfile.mkdtemp()

    with funcgrad.watch(model, optimizer, folder=folder) as watching:
        for x, y in zip(inputs, targets, strict=True):
            F.mse_loss(model(x), y).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

    print(*watching.incidents, sep="\n\n")
    print(f"\nThe curves are in {folder}/watch.html")
    return watching


if __name__ == "__main__":
    main()
