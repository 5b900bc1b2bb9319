"""The columns of a batch, as the vectorized engines hand them to the loss."""

from __future__ import annotations

from typing import NoReturn

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from funcgrad.gradients.engine import Unsupported, unsupported


class Unbatchable:
    """Stands for a column of Python objects. Code that only passes it along stays vectorized."""

    def __len__(self) -> int:
        return 1

    def _refuse(self, *_: object) -> NoReturn:
        raise unsupported("the loss reads a part of the batch that is not a plain tensor")

    __getitem__ = __iter__ = __getattr__ = __eq__ = __repr__ = __array__ = _refuse
    __dict__ = __class__ = property(_refuse)


def is_batchable(column: object) -> bool:
    if isinstance(column, PackedSequence):
        raise Unsupported("the batch holds a packed sequence")
    return isinstance(column, Tensor) and column.layout == torch.strided
