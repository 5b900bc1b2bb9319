"""Observes a route's ops: the random numbers it draws, and the counts it divides by."""

from __future__ import annotations

from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcgrad.judge.draws import RANDOM_OPS, drawn, is_shuffle
from funcgrad.pytorch.private import TorchDispatchMode, op_name, running_node, unobserved
from funcgrad.pytorch.source import Locator, Place, current_line


class Draw(NamedTuple):
    place: Place
    mark: tuple[int, float]
    """A fingerprint of the numbers."""
    in_backward: bool
    shuffle: bool


class OpLog(TorchDispatchMode):
    def __init__(self, locator: Locator) -> None:
        super().__init__()
        self._locator = locator
        self.draws: list[Draw] = []
        self.counts: dict[tuple[str, str], list[float]] = defaultdict(list)
        """By what was counted and the source line, the value at each call."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = op_name(func)
        if name in RANDOM_OPS:
            with unobserved():
                values = drawn(func, result).flatten().cpu().double()
                mark = float(values @ torch.arange(1, len(values) + 1, device="cpu").double().sin())
            shuffle = is_shuffle(func, drawn(func, result))
            late = running_node() is not None
            self.draws.append(Draw(self._locator.here(), (len(values), mark), late, shuffle))
        elif running_node() is None and (count := _count(name, args, result)):
            self.counts[count[0], current_line()].append(count[1])
        return result


def _count(name: str, args: Any, result: Any) -> tuple[str, float] | None:
    if name in ("nll_loss_forward", "nll_loss2d_forward") and args[3] == 1:  # 1 means "mean".
        return "target tokens" if args[2] is None else "in summed class weights", float(result[1])
    if not isinstance(result, Tensor) or result.ndim or not result.is_floating_point():
        return None
    if name == "mean" or name.endswith("_loss") or name.startswith("binary_cross_entropy"):
        return "averaged terms", args[0].numel()
    if name in ("div", "div_") and not isinstance(args[1], complex):
        return "in the loss's divisor", float(args[1])
    return None
