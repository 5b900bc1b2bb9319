"""Draws the picture in verdicts.md: `python docs/make_picture.py`."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import funcgrad


def right(model, batch):
    F.cross_entropy(model(batch[0]), batch[1]).backward()


def wrong(model, batch):
    """Two micro-batches, with 0.01% of the gradient lost below the last two layers."""
    for x, y in zip(batch[0].chunk(2), batch[1].chunk(2), strict=True):
        hidden = model[:4](x)
        hidden.register_hook(lambda grad: grad * 0.9999)
        (F.cross_entropy(model[4:](hidden), y) / 2).backward()


torch.manual_seed(0)
layers = [layer for _ in range(3) for layer in (nn.Linear(32, 32), nn.Tanh())]
model = nn.Sequential(*layers, nn.Linear(32, 5)).bfloat16()
batch = torch.randn(64, 32).bfloat16(), torch.randint(5, (64,))
report = funcgrad.compare(model, right, wrong, batch)
report.plot().savefig(Path(__file__).with_name("report.png"), dpi=110)
