"""Hugging Face's Trainer: three micro-batches of two against one batch of the same six samples."""

from tempfile import TemporaryDirectory

import torch
import transformers

from field.architectures import ARCHITECTURES, Architecture, padded
from field.findings.gaps import ACCUMULATED, WHOLE, first_gradient, show

TOKEN_MEANS = "bert roberta distilbert albert electra t5 bart pegasus marian whisper speech_to_text"


def named(name: str) -> Architecture:
    return next(architecture for architecture in ARCHITECTURES if architecture.name == name)


def gradients(architecture: Architecture, **options: object) -> list[torch.Tensor]:
    found = []
    for sizes in (ACCUMULATED, WHOLE):
        torch.manual_seed(0)
        model, samples = architecture.build(**options), architecture.samples(6)
        with TemporaryDirectory() as folder:
            settings = transformers.TrainingArguments(folder, remove_unused_columns=False, **sizes)
            found.append(first_gradient(transformers.Trainer(model, settings, padded, samples)))
    return found


def without_trainer(architecture: Architecture) -> torch.Tensor:
    torch.manual_seed(0)
    model, samples = architecture.build(), architecture.samples(6)
    model(**padded(samples)).loss.backward()
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


if __name__ == "__main__":
    show("llama, the control", *gradients(named("llama")), differs=False)
    # What the missing division by 3 leaves is the weighting of tokens.
    for name in TOKEN_MEANS.split():
        accumulated, whole = gradients(named(name))
        show(name, accumulated, whole)
        show(f"{name}, divided by 3", accumulated / 3, whole)
    for architecture in ARCHITECTURES:
        if architecture.kind == "classifier":
            accumulated, whole = gradients(architecture)
            show(str(architecture), accumulated, whole)
            show(f"{architecture}, divided by 3", accumulated / 3, whole, differs=False)
    show("resnet", *gradients(named("resnet")))
    for name in ("mixtral", "qwen3_moe"):
        show(f"{name}, the control", *gradients(named(name)), differs=False)
        show(f"{name} with its balance loss", *gradients(named(name), output_router_logits=True))
    # GPT-2 passes the audit, but its table of losses gives the mean a weight below 1.
    for name in ("llama", "gpt2"):
        _, whole = gradients(named(name))
        plain = without_trainer(named(name))
        show(f"{name}, Trainer against the model's own mean", whole, plain, differs=name == "gpt2")
