"""The part of `backward` that compares what a checkpoint computes again with what it computed.

PyTorch only compares shapes. If the values differ, the gradient is that of no loss that was taken.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from funcgrad.checks.spec import Measurement
from funcgrad.core.sketches import sketch_on_device, unit_roundoff
from funcgrad.core.state.randomness import RandomState
from funcgrad.pytorch.checkpoints import following_checkpoints
from funcgrad.pytorch.modes import is_faking
from funcgrad.pytorch.tensors import is_plain
from funcgrad.pytorch.transforms import transform_level
from funcgrad.pytorch.where import here
from funcgrad.record.events import Event
from funcgrad.record.recorder import Recorder
from funcgrad.report.finding import Finding, Harm
from funcgrad.report.wording import percent

_SLIGHT = 0.1
"""State that moves a little at each call, as spectral norm's does, changes the values by less."""


@dataclass(frozen=True)
class RecomputedDifferently(Finding):
    code = "backward"
    harm = Harm.WRONG_GRADIENT
    difference: float
    is_redrawn: bool

    def headline(self) -> str:
        return "a checkpoint computes other values when it runs again in the backward pass"

    def message(self) -> str:
        why = " It draws other random numbers the second time." if self.is_redrawn else ""
        return (
            f"{self.headline()}: they are about {percent(self.difference)} away from those of the "
            f"forward pass, so the gradient is not that of the loss.{why}"
        )

    def remedy(self) -> str:
        if self.is_redrawn:
            return (
                "Leave preserve_rng_state=True. That restores only PyTorch's global generators, so "
                "draw from Python's and NumPy's outside the checkpoint."
            )
        return (
            "Pass the checkpoint whatever changes before backward(). Look for a loop variable that "
            "its function closes over, an attribute or a mode that is set again, a torch.Generator "
            "of its own, or a buffer that it updates."
        )


@dataclass(frozen=True)
class Recomputed(Event):
    """One call of a checkpoint, whose two runs were compared."""

    finding: RecomputedDifferently | None


class _Value(NamedTuple):
    sketch: Tensor
    tensor: weakref.ref[Tensor]
    requires_grad: bool
    generators: list[int]
    """A hash of each one's state."""


class _CheckpointCall:
    """Hears one checkpoint's tensors: those of the forward pass, and then the same ones again."""

    def __init__(self, measurement: Recomputing) -> None:
        self._measurement, self._where = measurement, str(here())
        self._generators = RandomState().hashes()
        self._values: list[_Value | None] = []
        self._again: Iterator[_Value | None] | None = None
        self._unit = 0.0
        self._differences: list[tuple[Tensor, bool]] = []

    def runs_again(self) -> None:
        self._again = iter(self._values if self._measurement.is_on else ())

    def note(self, tensor: Tensor) -> None:
        self._measurement.guard.hook(self._note)(tensor)

    def _note(self, tensor: Tensor) -> None:
        with self._measurement.recorder.measuring():
            if self._again is None:
                self._values.append(self._value(tensor))
            elif (first := next(self._again, None)) and (second := self._value(tensor)):
                self._compare(first, second)

    def _value(self, tensor: Tensor) -> _Value | None:
        """None for integers, which may be a kernel's workspace, with whatever was in its memory."""
        if not is_plain(tensor) or not (tensor.is_floating_point() or tensor.dtype == torch.bool):
            return None
        if tensor.is_floating_point():
            self._unit = max(self._unit, unit_roundoff(tensor.dtype))
        if torch.is_autocast_enabled(kind := tensor.device.type):
            self._unit = max(self._unit, unit_roundoff(torch.get_autocast_dtype(kind)))
        generators = RandomState().hashes()
        return _Value(
            sketch_on_device(tensor), weakref.ref(tensor), tensor.requires_grad, generators
        )

    def _compare(self, first: _Value, second: _Value) -> None:
        states = zip(self._generators, first.generators, second.generators, strict=False)
        is_redrawn = any(start != one != other for start, one, other in states)
        # What needs no gradient may be a workspace too, or running statistics. Masks count.
        may_be_a_mask = is_redrawn and first.tensor() is not second.tensor()
        if first.sketch.shape == second.sketch.shape and (second.requires_grad or may_be_a_mask):
            size = torch.maximum(first.sketch.norm(), second.sketch.norm())
            self._differences.append(((first.sketch - second.sketch).norm() / size, is_redrawn))

    def result(self) -> Recomputed | None:
        """The first tensor to differ tells why. Kernels that add in any order stay far below."""
        for measured, is_redrawn in self._differences:
            if float(measured) > math.sqrt(self._unit):
                largest = max(float(one.nan_to_num()) for one, _ in self._differences)
                is_slight = largest < _SLIGHT and not is_redrawn
                return Recomputed(
                    RecomputedDifferently(self._where, largest, is_redrawn, is_warning=is_slight)
                )
        return Recomputed(None) if self._differences else None


class Recomputing(Measurement):
    def __init__(self, recorder: Recorder, steps: range) -> None:
        super().__init__(recorder, steps)
        self._calls: list[_CheckpointCall] = []

    @property
    def is_on(self) -> bool:
        return self.step in self.steps and not self.recorder.is_busy

    def patches(self) -> AbstractContextManager[object]:
        return following_checkpoints(self.guard.hook(self._checkpoint_called))

    def _checkpoint_called(self) -> _CheckpointCall | None:
        if not self.is_on or is_faking() or transform_level():
            return None
        with self.recorder.measuring():
            self._calls.append(_CheckpointCall(self))
        return self._calls[-1]

    def steps_recorded(self) -> None:
        self.steps = range(0)

    def finish(self) -> Sequence[Event]:
        with self.recorder.measuring():
            return [result for call in self._calls if (result := call.result())]
