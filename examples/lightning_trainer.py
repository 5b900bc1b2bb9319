"""Does Lightning's accumulate_grad_batches give the full batch's gradient?

It needs the `lightning` extra.
"""

import logging

import lightning
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import funcgrad


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))

    def training_step(self, batch):
        return F.cross_entropy(self.layers(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def full_batch(model, batch):
    model.training_step(batch).backward()


def lightning_step(model, batch):
    """Lightning clears .grad before a step, so the last step's gradients are still there."""
    trainer = lightning.Trainer(
        accelerator="cpu", accumulate_grad_batches=4, max_steps=1, barebones=True
    )
    trainer.fit(model, DataLoader(TensorDataset(*batch), batch_size=4))


def main():
    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.ERROR)
    torch.manual_seed(0)
    model, reports = Classifier(), []
    for size in (16, 14):
        batch = torch.randn(size, 8), torch.randint(4, (size,))
        reports.append(funcgrad.compare(model, full_batch, lightning_step, batch))
        print(f"{size} samples in micro-batches of 4:\n{reports[-1]}\n")
    return reports


if __name__ == "__main__":
    main()
