"""Moves values by a rounding error or so, to learn what rounding alone does to a result."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from funcgrad.state.memory import widest
from funcgrad.summation.formats import as_real


@dataclass(frozen=True)
class Nudge:
    seed: int
    size: float = 0.0
    """The relative change, if it is to be more than the dtype's last digit or two."""

    data: bool = False
    """Whether a trial moves buffers and captured tensors instead of weights, besides the batch."""

    def apply_(self, tensor: Tensor, rounded_to: torch.dtype | None = None) -> Tensor:
        """Equal values stay equal and whole numbers stay whole, so ties, masks and labels hold."""
        if (
            not (tensor.is_floating_point() or tensor.is_complex())
            or tensor.layout != torch.strided
        ):
            return tensor
        values = as_real(tensor.detach())
        wide = values.to(widest(values.device))
        size = max(self.size, 1.5 * torch.finfo(rounded_to or values.dtype).eps)
        shift = torch.sin(wide.frexp().mantissa.abs() * (100_003.7 + 7_919.3 * self.seed))
        values.copy_(torch.where(wide == wide.round(), wide, wide + wide * shift * size))
        return tensor
