"""How many samples run at once."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import nn

# One activation above this share of the budget foretells that the chunk will not fit.
_LARGE = 1 / 16
# On a CPU, larger activations cost page faults, and fewer samples read large weights too often.
_CPU_ACTIVATION, _CPU_SAMPLES = 2**23, 16
_REMEMBERED = 64


class OverBudget(BaseException):
    """The chunk needs more memory than it was given, or is likely to."""


class Footprint(NamedTuple):
    """One sample's bytes: of all that its pass holds, and of its largest activation."""

    total: int
    largest: int

    def fits(self, budget: float) -> bool:
        return self.total <= budget and self.largest <= budget * _LARGE

    def chunk_size(self, n: int, budget: float, device: torch.device) -> int:
        if self.fits(budget / n):
            return n
        # Half, to leave the backward pass room for its own tensors.
        size = max(1, int(budget / 2 // max(1, self.total)))
        if device.type == "cpu":
            size = min(size, max(_CPU_SAMPLES, _CPU_ACTIVATION // max(1, self.largest)))
        return math.ceil(n / math.ceil(n / size))


_footprints: WeakKeyDictionary[nn.Module, dict[Hashable, Footprint]] = WeakKeyDictionary()


def footprints_of(model: nn.Module) -> dict[Hashable, Footprint]:
    """What earlier calls measured, so that a training loop does not measure at every step."""
    known = _footprints.setdefault(model, {})
    if len(known) > _REMEMBERED:
        known.clear()
    return known
