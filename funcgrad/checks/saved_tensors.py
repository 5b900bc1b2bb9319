"""The part of `backward` that compares what checkpoints and hooks give back with what they got.

PyTorch compares shapes at most. If the values differ, the gradient is that of no loss at all.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from funcgrad.checks.spec import Measurement
from funcgrad.core.sketches import sketch_on_device, unit_roundoff
from funcgrad.pytorch.checkpoints import following_reentrant_checkpoints
from funcgrad.pytorch.modes import is_faking
from funcgrad.pytorch.saved import Follow, following_hooks, has_memory, may_be_workspace
from funcgrad.pytorch.tensors import is_plain
from funcgrad.pytorch.transforms import transform_level
from funcgrad.pytorch.where import here
from funcgrad.record.events import Event
from funcgrad.record.recorder import Recorder
from funcgrad.report.finding import Finding, Harm
from funcgrad.report.wording import percent

_SLIGHT = 0.1
"""State that moves a little at each call, and compression to 8 bits, change values by less."""


@dataclass(frozen=True)
class SavedTensorDiffers(Finding):
    code = "backward"
    harm = Harm.WRONG_GRADIENT
    difference: float
    first: str
    """The line of the first tensor that differs."""
    is_checkpoint: bool

    def headline(self) -> str:
        if self.is_checkpoint:
            return "a checkpoint computes other values when it runs again in the backward pass"
        return "hooks on saved tensors give the backward pass other values than were saved"

    def message(self) -> str:
        first = f" The first to differ is used at {self.first}." * (self.first != self.where)
        return (
            f"{self.headline()}: they are up to {percent(self.difference)} away from those of the "
            f"forward pass, so the gradient is not that of the loss.{first}"
        )

    def remedy(self) -> str:
        if not self.is_checkpoint:
            return (
                "Nothing needs to change if they compress on purpose. Otherwise keep a copy of "
                "each tensor that nothing writes to before backward(): PyTorch does not check "
                "that under hooks."
            )
        return (
            "Nothing that its function reads may change before backward(): pass a loop's variable "
            "as an argument, and switch modes, adapters and attributes only afterwards. Leave "
            "preserve_rng_state=True. Draw from any generator but PyTorch's global ones, and "
            "update buffers, outside the checkpoint."
        )


@dataclass(frozen=True)
class GivenBack(Event):
    """One call of a checkpoint, or one block under hooks, whose tensors were compared."""

    finding: SavedTensorDiffers | None


class _SavedTogether:
    """The tensors of one such call or block."""

    def __init__(self, measurement: ComparingSaved, is_checkpoint: bool) -> None:
        self._measurement, self._is_checkpoint = measurement, is_checkpoint
        self._where, self._unit = str(here()), 0.0
        self._lines: list[str] = []
        self._sketches: dict[int, tuple[torch.Size, Tensor]] = {}
        self._differences: dict[int, Tensor] = {}
        """They stay on the device, so that the host does not wait for each."""

    def saved(self, tensor: Tensor) -> Callable[[Tensor], object] | None:
        with self._measurement.recorder.measuring():
            if not _is_readable(tensor):
                return None
            if tensor.is_floating_point() or tensor.is_complex():
                self._unit = max(self._unit, unit_roundoff(tensor.dtype))
            if torch.is_autocast_enabled(kind := tensor.device.type):
                self._unit = max(self._unit, unit_roundoff(torch.get_autocast_dtype(kind)))
            number = len(self._lines)
            self._lines.append(str(here()))
            self._sketches[number] = tensor.shape, sketch_on_device(tensor)
            given_back = partial(self._given_back, number, tensor.requires_grad)
        return self._measurement.guard.hook(given_back)

    def _given_back(self, number: int, required_grad: bool, tensor: Tensor) -> None:
        """Only the first time counts: a backward may use up what it has saved."""
        if not self._measurement.is_on or number not in self._sketches:
            return
        shape, first = self._sketches.pop(number)
        with self._measurement.recorder.measuring():
            is_defined = required_grad or tensor.requires_grad or not may_be_workspace(tensor)
            if is_defined and _is_readable(tensor) and tensor.shape == shape:
                second = sketch_on_device(tensor).to(first.device)
                size = torch.maximum(first.norm(), second.norm())
                self._differences[number] = ((first - second).norm() / size).nan_to_num()

    def result(self) -> GivenBack | None:
        """Kernels that add in any order stay far below the square root of the rounding unit."""
        limit = math.sqrt(self._unit) if self._is_checkpoint else _SLIGHT
        differing = {
            k: value for k, one in self._differences.items() if (value := float(one)) > limit
        }
        if not differing:
            return GivenBack(None) if self._differences else None
        largest, first = max(differing.values()), self._lines[min(differing)]
        is_warning = largest < _SLIGHT or not self._is_checkpoint
        return GivenBack(
            SavedTensorDiffers(
                self._where, largest, first, self._is_checkpoint, is_warning=is_warning
            )
        )


def _is_readable(tensor: Tensor) -> bool:
    return is_plain(tensor) and not tensor.is_meta and has_memory(tensor)


class ComparingSaved(Measurement):
    def __init__(self, recorder: Recorder, steps: range) -> None:
        super().__init__(recorder, steps)
        self._all: list[_SavedTogether] = []

    @property
    def is_on(self) -> bool:
        return self.step in self.steps and not self.recorder.is_busy

    @contextmanager
    def patches(self) -> Iterator[None]:
        begins = self.guard.hook(self._saving_begins)
        with following_hooks(begins), following_reentrant_checkpoints(partial(begins, True)):
            yield

    def _saving_begins(self, is_checkpoint: bool) -> Follow | None:
        if not self.is_on or is_faking() or transform_level():
            return None
        self._all.append(together := _SavedTogether(self, is_checkpoint))
        return self.guard.hook(lambda tensor: together.saved(tensor) if self.is_on else None)

    def steps_recorded(self) -> None:
        self.steps = range(0)

    def finish(self) -> Sequence[Event]:
        with self.recorder.measuring():
            return [result for together in self._all if (result := together.result())]
