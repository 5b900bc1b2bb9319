"""open_clip: three micro-batches of two give the gradient of one batch of the same six pairs.

Each backward pass differentiates the whole step's mean, but only through its own micro-batch's
features. So the passes add up to that mean's gradient, and no division is missing.
"""

from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from field.captions import train_clip
from field.findings.gaps import show


class FirstStep(Exception):
    """Ends the training."""


def first_gradient(options: str) -> torch.Tensor:
    found = []

    def read(optimizer: torch.optim.Optimizer, *_: object) -> None:
        for group in optimizer.param_groups:
            found.extend(parameter.grad.flatten() for parameter in group["params"])
        raise FirstStep

    with (
        TemporaryDirectory() as folder,
        register_optimizer_step_pre_hook(read),
        suppress(FirstStep),
    ):
        train_clip(Path(folder), options)
    return torch.cat(found)


if __name__ == "__main__":
    whole = first_gradient("--batch-size 6")
    show("accumulated", first_gradient("--batch-size 2 --accum-freq 3"), whole, differs=False)
    show("two of the pairs, the control", first_gradient("--batch-size 2"), whole)
