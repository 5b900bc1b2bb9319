"""Kernels that take float64 tensors and work in float32 inside, as most Triton kernels do.

Those tensors have no shadows. What gives such a kernel away is that float32 holds all its results.
"""

from __future__ import annotations

from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from funcgrad.pytorch.dispatch import Op, Proceed, tensors_of
from funcgrad.replay.nudge import is_rounded
from funcgrad.replay.shadows import Shadows

_ALLOCATIONS = ("empty", "zeros", "clone", "lift_fresh")


class Narrowing:
    def __init__(self, shadows: Shadows) -> None:
        self._shadows = shadows
        self._unread: WeakSet[Any] = WeakSet()
        """The storages that a kernel may have filled since they were made."""

    def __call__(self, op: Op, proceed: Proceed) -> Any:
        if op.is_view and op.name != "lift_fresh":
            return proceed(op)
        for tensor in filter(_is_double, op.tensors if "_like" not in op.name else ()):
            if tensor.untyped_storage() in self._unread and not op.name.startswith("new_"):
                self._unread.discard(tensor.untyped_storage())
                if not any(tensor is other for other in op.written) and _fits_float32(tensor):
                    self._shadows.note_kernel("a kernel that works in float32", torch.float32)
        result = proceed(op)
        if op.func.namespace != "aten" or any(part in op.name for part in _ALLOCATIONS):
            copied = op.name == "clone" and _is_double(op.args[0]) and _fits_float32(op.args[0])
            for tensor in filter(_is_double, () if copied else tensors_of(result)):
                if op.name != "lift_fresh" or not tensor.untyped_storage().resizable():
                    self._unread.add(tensor.untyped_storage())
        return result


def _is_double(tensor: Tensor) -> bool:
    return tensor.dtype == torch.float64 and tensor.layout == torch.strided and not tensor.is_meta


def _fits_float32(values: Tensor) -> bool:
    return bool(((values.float() == values).all() & is_rounded(values).any()).item())
