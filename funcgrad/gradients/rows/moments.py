"""The mean and variance of rows that arrive in groups, in constant memory."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass
class Moments:
    count: int
    mean: Tensor
    scatter: Tensor
    """The sum of squared deviations from the mean."""
    lost: Tensor | None = None
    """What rounding has taken from `mean` so far."""

    def merge(self, other: Moments) -> None:
        """Chan's update, with a compensated mean. It reuses the memory of `other`."""
        count = self.count + other.count
        self.lost = torch.zeros_like(self.mean) if self.lost is None else self.lost
        delta = other.mean.sub_(self.mean).sub_(self.lost)
        size = delta.abs() if delta.is_complex() else delta
        self.scatter.add_(other.scatter).addcmul_(
            size, size, value=self.count * other.count / count
        )
        step = self.lost.add_(delta, alpha=other.count / count)
        mean = torch.add(self.mean, step, out=delta)
        # Zero on paper. In floats it is the part of `step` that the new mean could not hold.
        self.lost = step.add_(self.mean.sub_(mean))
        self.mean, self.count = mean, count

    def to(self, device: torch.device | str) -> Moments:
        return Moments(self.count, self.mean.to(device), self.scatter.to(device))
