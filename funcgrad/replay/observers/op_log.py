"""Observes a route's ops: the random numbers it draws, and the counts it divides by."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcgrad.pytorch.private import running_node
from funcgrad.pytorch.source import Place, current_line
from funcgrad.replay.draws import drawn, is_draw, is_shuffle
from funcgrad.replay.mode import Op, Proceed
from funcgrad.replay.scene import Scene


class Draw(NamedTuple):
    place: Place
    mark: tuple[int, float]
    """A fingerprint of the numbers."""
    in_backward: bool
    shuffle: bool


@dataclass
class Ops:
    draws: list[Draw] = field(default_factory=list)
    counts: dict[tuple[str, str], list[float]] = field(default_factory=dict)
    """By what was counted and the source line, the value at each call."""


def op_log(scene: Scene) -> Ops:
    log = Ops()

    def hook(op: Op, proceed: Proceed) -> Any:
        result, late = proceed(op), running_node() is not None
        if is_draw(op):
            values = drawn(op, result).flatten().cpu().double()
            mark = float(values @ torch.arange(1, len(values) + 1, device="cpu").double().sin())
            log.draws.append(Draw(scene.locator.here(), (len(values), mark), late, is_shuffle(op)))
        elif not late and (count := _count(op, result)):
            what, value = count
            exact = scene.exact(value) if isinstance(value, Tensor) else value
            log.counts.setdefault((what, current_line()), []).append(float(exact))
        return result

    scene.mode.add(hook)
    return log


def _count(op: Op, result: Any) -> tuple[str, float | Tensor] | None:
    name, args = op.name, op.args
    if name in ("nll_loss_forward", "nll_loss2d_forward") and args[3] == 1:  # 1 means "mean".
        return "target tokens" if args[2] is None else "in summed class weights", result[1]
    if not isinstance(result, Tensor) or result.ndim or not result.is_floating_point():
        return None
    if name == "mean" or name.endswith("_loss") or name.startswith("binary_cross_entropy"):
        return "averaged terms", args[0].numel()
    if name in ("div", "div_") and not isinstance(args[1], complex):
        return "in the loss's divisor", args[1]
    return None
