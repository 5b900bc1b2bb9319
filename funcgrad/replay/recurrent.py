"""Fused recurrent layers keep a workspace in their own dtype, so a replay takes the plain form."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from funcgrad.pytorch.modules import recurrent_calls


def unfused_recurrence() -> AbstractContextManager[None]:
    return recurrent_calls(_unfused)


def _unfused(function: Callable[..., Any], *args: Any) -> Any:
    backend: Any = torch.backends.mkldnn if args[0].is_cpu else torch.backends.cudnn
    # A packed sequence comes with its batch sizes, and the state follows those.
    packed = isinstance(args[1], Tensor) and not args[1].is_floating_point()
    layers, dropout, train = args[4 + packed : 7 + packed]
    if layers > 1 and dropout and train and not args[0].is_cpu:
        return function(*args)  # Only cuDNN's kernel draws the masks of the working run.
    enabled, backend.enabled = backend.enabled, False
    try:
        return function(*args)
    finally:
        backend.enabled = enabled
