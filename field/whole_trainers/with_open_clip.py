"""open_clip's training script, whose accumulation contrasts each pair with the whole step's."""

from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import torch

from field.captions import train_clip


def train(folder: Path, bug: bool) -> None:
    with mock.patch.object(torch.optim.AdamW, "zero_grad") if bug else nullcontext():
        train_clip(folder, "--batch-size 2 --accum-freq 3 --grad-clip-norm 1")
