"""Branches on a value that differs from sample to sample, which Hugging Face's models take."""

from __future__ import annotations

from torch import Tensor

from funcgrad.gradients.engine import unsupported
from funcgrad.pytorch.transforms import outside_transforms, physical


class Branched(BaseException):
    """The samples of a chunk take different branches; `taken[i]` is sample i's."""

    def __init__(self, taken: list[bool], where: BaseException) -> None:
        self.taken, self.where = taken, where


def common_branch(condition: Tensor, drew: bool) -> bool:
    """Hugging Face models skip a mask that hides nothing. Samples that agree stay together.

    Branches elsewhere are left to fail: they seldom divide a batch into only a few groups.
    """
    plain, hidden = physical(condition)
    if len(hidden) != 1 or condition.numel() != 1:
        return bool(condition)
    with outside_transforms():
        taken = plain.flatten().bool().tolist()
    if len(set(taken)) > 1:
        if drew:  # Sorting samples by a random branch, then drawing again, would bias it.
            raise unsupported("the samples branch on random numbers")
        raise Branched(taken, unsupported("the samples take too many different branches"))
    return bool(taken[0])
