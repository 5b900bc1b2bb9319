"""TRL's preference trainers: three micro-batches of two against one batch of the same six pairs."""

import copy
from tempfile import TemporaryDirectory

import torch
from datasets import Dataset
from trl import DPOConfig, DPOTrainer
from trl.experimental.cpo import CPOConfig, CPOTrainer
from trl.experimental.orpo import ORPOConfig, ORPOTrainer

from field import words
from field.architectures import ARCHITECTURES
from field.findings.gaps import ACCUMULATED, WHOLE, first_gradient, show


def gradients(trainer, config, **options):
    columns = {k: words.sentences(i, 6) for i, k in enumerate(("prompt", "chosen", "rejected"))}
    for sizes in (ACCUMULATED, WHOLE):
        torch.manual_seed(0)
        model = next(a for a in ARCHITECTURES if a.name == "llama").build()
        given = {"train_dataset": Dataset.from_dict(columns), "processing_class": words.tokenizer()}
        given |= {"ref_model": copy.deepcopy(model)} if trainer is DPOTrainer else {}
        with TemporaryDirectory() as folder:
            settings = config(folder, bf16=False, **sizes, **options)
            yield first_gradient(trainer(model, args=settings, **given))


if __name__ == "__main__":
    show("DPO, the control", *gradients(DPOTrainer, DPOConfig), differs=False)
    show("DPO with sft", *gradients(DPOTrainer, DPOConfig, loss_type=["sigmoid", "sft"]))
    show("CPO", *gradients(CPOTrainer, CPOConfig))
    show("ORPO", *gradients(ORPOTrainer, ORPOConfig))
