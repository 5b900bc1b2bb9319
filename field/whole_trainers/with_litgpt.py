"""litgpt's pretraining with accumulation, without the compilation that it asks for."""

from pathlib import Path
from unittest import mock

import torch
from lightning import Fabric
from litgpt import Config, pretrain
from litgpt.args import EvalArgs, TrainArgs
from litgpt.data import DataModule
from torch.utils.data import DataLoader

VOCABULARY, LENGTH, MICRO_BATCHES = 64, 8, 3
_BACKWARD = Fabric.backward


class Tokens(DataModule):
    def connect(self, **_: object) -> None:
        self.rows = torch.randint(VOCABULARY, (48, LENGTH + 1))

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.rows, batch_size=2)

    val_dataloader = train_dataloader


def _undivided(fabric: Fabric, loss: torch.Tensor) -> None:
    _BACKWARD(fabric, loss * MICRO_BATCHES)


def train(folder: Path, bug: bool) -> None:
    model = Config(block_size=LENGTH, padded_vocab_size=VOCABULARY, n_layer=1, n_head=2, n_embd=16)
    settings = TrainArgs(
        global_batch_size=2 * MICRO_BATCHES,
        micro_batch_size=2,
        max_tokens=48 * LENGTH,
        max_norm=1.0,
        lr_warmup_steps=1,
    )
    with (
        mock.patch.object(torch, "compile", lambda model: model),
        mock.patch.object(Fabric, "backward", _undivided if bug else _BACKWARD),
    ):
        pretrain.setup(
            "tiny",
            model,
            out_dir=folder,
            precision="32-true",
            data=Tokens(),
            train=settings,
            eval=EvalArgs(max_iters=1),
            devices=1,
            logger_name="csv",
        )
