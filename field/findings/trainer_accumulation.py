"""Hugging Face's Trainer: three micro-batches of two against one batch of the same six samples."""

from tempfile import TemporaryDirectory

import torch
import transformers

from field.architectures import ARCHITECTURES, padded
from field.findings.gaps import ACCUMULATED, WHOLE, first_gradient, show

TOKEN_MEANS = "bert roberta distilbert albert electra t5 bart pegasus marian whisper speech_to_text"


def gradients(name, **options):
    architecture = next(a for a in ARCHITECTURES if a.name == name)
    for sizes in (ACCUMULATED, WHOLE):
        torch.manual_seed(0)
        model, samples = architecture.build(**options), architecture.samples(6)
        with TemporaryDirectory() as folder:
            settings = transformers.TrainingArguments(folder, remove_unused_columns=False, **sizes)
            yield first_gradient(transformers.Trainer(model, settings, padded, samples))


if __name__ == "__main__":
    show("llama, the control", *gradients("llama"), differs=False)
    for name in (*TOKEN_MEANS.split(), "resnet"):
        show(name, *gradients(name))
    for name in ("mixtral", "qwen3_moe"):
        show(f"{name}, the control", *gradients(name), differs=False)
        show(f"{name} with its balance loss", *gradients(name, output_router_logits=True))
