"""Whole trainers from PyPI, each audited as it is and with a planted bug.

Each `with_*` module has `train(folder, bug)`, which trains on synthetic data in an empty folder.
That of DeepSpeed is a script instead, because it needs two processes.
A module is imported only when its case runs, since the libraries take long to load.
"""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import funcgrad


class Bug(NamedTuple):
    description: str
    check: str
    """The check that must fail."""


NO_DIVISION = Bug("no division by the accumulation steps", "loss")
EARLY_ZERO_GRAD = Bug("zero_grad before each micro-batch", "accumulation")
NO_ZERO_GRAD = Bug("no zero_grad", "accumulation")
LATE_CLIP = Bug("clipping after the step", "clipping")

_TRAINERS = {
    "litgpt": ("with_litgpt", NO_DIVISION),
    "open_clip": ("with_open_clip", NO_ZERO_GRAD),
    "sentence-transformers": ("with_sentence_transformers", LATE_CLIP),
    "Stable-Baselines3": ("with_stable_baselines3", NO_ZERO_GRAD),
    "Ultralytics": ("with_ultralytics", EARLY_ZERO_GRAD),
    "fastai": ("with_fastai", NO_DIVISION),
    "Keras": ("with_keras", NO_ZERO_GRAD),
    "MONAI": ("with_monai", EARLY_ZERO_GRAD),
    "PyTorch Geometric": ("with_torch_geometric", LATE_CLIP),
    "DeepSpeed": ("with_deepspeed", NO_DIVISION),
}
PLANTED = {f"planted bug: {name}": bug for name, (_, bug) in _TRAINERS.items()}


def _audit(module: str, bug: bool) -> funcgrad.Report:
    if module == "with_deepspeed":
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
        local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        script = [str(Path(__file__).with_name(f"{module}.py")), *(["--bug"] if bug else [])]
        return funcgrad.audit([*torchrun, *local, *script])
    train = import_module(f"{__name__}.{module}").train
    with TemporaryDirectory() as folder:
        return funcgrad.audit(partial(train, Path(folder), bug))


def cases() -> Iterator[tuple[str, Callable[[], funcgrad.Report]]]:
    for name, (module, _) in _TRAINERS.items():
        yield f"whole trainer: {name}", partial(_audit, module, bug=False)
        yield f"planted bug: {name}", partial(_audit, module, bug=True)
