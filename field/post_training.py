"""One accumulated step of each TRL trainer that runs on a CPU."""

import copy
from functools import partial
from importlib import import_module

import torch
import transformers
from datasets import Dataset

from field import words
from field.architectures import small
from field.trainers import LLAMA, arguments, audited

_COLUMNS = {"prompt": words.sentences(0)}
_PAIRS = _COLUMNS | {"chosen": words.sentences(1), "rejected": words.sentences(2)}
_TEXTS = _COLUMNS | {"completion": words.sentences(1)}
_SAMPLING = {"max_completion_length": 5, "num_generations": 2}


def _reward(completions, **_):
    return [sum(map(ord, text)) % 7 / 7 for text in completions]


def _copy(model):
    return {"ref_model": copy.deepcopy(model)}


def _teacher(_):
    return {"teacher_model": LLAMA.build()}


def _rewarded(_):
    return {"reward_funcs": _reward}


def train(folder, name, columns, helpers=lambda model: {}, **options):
    package, _, kind = name.rpartition(".")
    module = import_module(f"trl.{package}".rstrip("."))
    torch.manual_seed(0)
    model = LLAMA.build()
    if kind == "Reward":
        config = small("llama", num_labels=1)
        model = transformers.AutoModelForSequenceClassification.from_config(config)
    getattr(module, f"{kind}Trainer")(
        model=model,
        args=getattr(module, f"{kind}Config")(**arguments(folder, bf16=False, **options)),
        train_dataset=Dataset.from_dict(columns),
        processing_class=words.tokenizer(),
        **helpers(model),
    ).train()


def _trainer(name, columns, *helpers, **options):
    return lambda folder: train(folder, name, columns, *helpers, **options)


_TRAINERS = {
    "SFT": _trainer("SFT", _TEXTS),
    "SFT, dft loss": _trainer("SFT", _TEXTS, loss_type="dft"),
    "DPO": _trainer("DPO", _PAIRS, _copy),
    "DPO, ipo loss": _trainer("DPO", _PAIRS, _copy, loss_type=["ipo"]),
    "DPO, with the sft loss": _trainer("DPO", _PAIRS, _copy, loss_type=["sigmoid", "sft"]),
    "KTO": _trainer("KTO", _TEXTS | {"label": [i % 3 > 0 for i in range(12)]}, _copy),
    "Reward": _trainer("Reward", _PAIRS),
    "GRPO": _trainer("GRPO", _COLUMNS, _rewarded, **_SAMPLING),
    "RLOO": _trainer("RLOO", _COLUMNS, _rewarded, beta=0.0, **_SAMPLING),
    "Distillation": _trainer("Distillation", _COLUMNS, _teacher, max_completion_length=5),
    "CPO": _trainer("experimental.cpo.CPO", _PAIRS),
    "ORPO": _trainer("experimental.orpo.ORPO", _PAIRS),
}


def cases():
    for name, trainer in _TRAINERS.items():
        yield f"TRL: {name}", partial(audited, trainer)
