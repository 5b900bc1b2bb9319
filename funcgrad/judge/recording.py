"""What a replay has to take over from a working run: random numbers, and dtypes' epsilons."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from funcgrad.judge.draws import RANDOM_OPS, drawn
from funcgrad.pytorch.private import TorchDispatchMode, load_compiler, op_name
from funcgrad.pytorch.source import is_ours
from funcgrad.state.preserve import eager, patched

true_finfo = torch.finfo


@contextmanager
def answering_finfo(answer: Callable[[object, torch.dtype], Any]) -> Iterator[None]:
    """Send the `torch.finfo` calls of all code but funcgrad's to `answer(call site, dtype)`."""
    active = True

    def finfo(dtype: torch.dtype | None = None) -> Any:
        caller, dtype = sys._getframe(1), dtype or torch.get_default_dtype()
        if not active or is_ours(caller.f_code.co_filename):
            return true_finfo(dtype)
        return answer((caller.f_code, caller.f_lasti), dtype)

    load_compiler()
    try:
        with eager(), patched(torch, "finfo", finfo):
            yield
    finally:
        active = False  # A module imported meanwhile may have kept the function.


class Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.draws: deque[Tensor] = deque()
        self.formats: dict[object, torch.dtype] = {}
        """The dtype that each call site of `torch.finfo` asked about."""

    @contextmanager
    def recording(self) -> Iterator[None]:
        def answer(site: object, dtype: torch.dtype) -> Any:
            self.formats[site] = dtype
            return true_finfo(dtype)

        with answering_finfo(answer), self:
            yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if op_name(func) in RANDOM_OPS:
            self.draws.append(drawn(func, result).clone())
        return result
