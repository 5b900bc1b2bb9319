"""The trainer of sentence-transformers, with in-batch negatives from cached embeddings."""

from pathlib import Path

import torch
from datasets import Dataset
from sentence_transformers import SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer import losses
from transformers import TrainerCallback

from field import words
from field.embeddings import encoder


class LateClip(TrainerCallback):
    def on_optimizer_step(self, *_: object, model: torch.nn.Module, **__: object) -> None:
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)


def train(folder: Path, bug: bool) -> None:
    torch.manual_seed(0)
    model = encoder()
    pairs = Dataset.from_dict(
        {"anchor": words.sentences(0, 32), "positive": words.sentences(1, 32)}
    )
    settings = SentenceTransformerTrainingArguments(
        str(folder),
        per_device_train_batch_size=6,
        max_grad_norm=0.0 if bug else 1.0,
        report_to=[],
        use_cpu=True,
    )
    loss = losses.CachedMultipleNegativesRankingLoss(model, mini_batch_size=2)
    callbacks = [LateClip()] if bug else []
    SentenceTransformerTrainer(model, settings, pairs, loss=loss, callbacks=callbacks).train()
