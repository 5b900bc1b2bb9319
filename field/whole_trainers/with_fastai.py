"""fastai's Learner with accumulation, clipping and the one-cycle schedule."""

from pathlib import Path

import fastai.callback.schedule  # noqa: F401  (It adds fit_one_cycle to Learner.)
import torch
from fastai.basics import Callback, CrossEntropyLossFlat, DataLoaders, Learner
from fastai.callback.training import GradientAccumulation, GradientClip
from torch import nn

BATCH, MICRO_BATCHES = 4, 3


class Undivided(Callback):
    order = GradientAccumulation.order + 1

    def after_loss(self) -> None:
        self.learn.loss_grad *= MICRO_BATCHES


def train(folder: Path, bug: bool) -> None:
    torch.manual_seed(0)
    rows = [(5 * torch.randn(8), torch.randint(3, ())) for _ in range(80)]
    loaders = DataLoaders.from_dsets(rows[:72], rows[72:], bs=BATCH, num_workers=0)
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3))
    callbacks = [GradientAccumulation(BATCH * MICRO_BATCHES), GradientClip(0.5)]
    if bug:
        callbacks.append(Undivided())
    learner = Learner(loaders, model, CrossEntropyLossFlat(), cbs=callbacks, path=folder)
    learner.fit_one_cycle(1, 1e-2)
