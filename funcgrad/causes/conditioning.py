"""The computation itself amplifies rounding errors."""

from __future__ import annotations

from contextlib import AbstractContextManager
from functools import partial

import torch
from torch import Tensor

from funcgrad.causes.module_log import observing
from funcgrad.judge.measure import distance, ratio, sketch
from funcgrad.judge.reporting import digits_text
from funcgrad.judge.trial import Trial
from funcgrad.pytorch.private import unobserved
from funcgrad.report.data import Cause

_TELLING = 20  # An amplification that ordinary layers do not reach.


def _first_calls(
    trial: Trial, side: int, dtype: torch.dtype | None
) -> dict[tuple[str, str], Tensor]:
    """Sketches of each module's input and output and of their gradients, in order of time."""
    seen: dict[tuple[str, str], Tensor] = {}

    def gradient(key: tuple[str, str], grad: Tensor | None) -> None:
        if grad is not None and key not in seen:
            with unobserved():
                seen[key] = sketch(grad)

    def value(kind: str, label: str, tensor: Tensor) -> None:
        if (label, kind) not in seen and tensor.is_floating_point():
            seen[label, kind] = sketch(tensor)
            if tensor.requires_grad:
                tensor.register_hook(partial(gradient, (label, f"{kind} gradient")))

    def watch() -> AbstractContextManager[None]:
        seen.clear()
        return observing(trial.model, partial(value, "input"), partial(value, "output"))

    trial.run(side, dtype, watch)
    return seen


def _amplifier(trial: Trial, side: int, unit: float) -> tuple[float, str]:
    """The largest growth of the relative error from one observed tensor to the next, and where."""
    working, replay = (_first_calls(trial, side, dtype) for dtype in (None, torch.float64))
    best, level, previous = (0.0, ""), unit, ("the batch", "")
    for key, exact in replay.items():
        if key not in working or working[key].shape != exact.shape or not exact.any():
            continue
        error = min(1.0, ratio(distance(working[key], exact), distance(exact)))
        label, kind = key
        if kind == "output":
            where = label
        elif kind == "input gradient" or previous[1] == "output gradient":
            where = f"the backward pass of {label if kind == 'input gradient' else previous[0]}"
        else:
            where = f"the code {'before' if kind == 'input' else 'after'} {label}"
        best = max(best, (error / level, where), key=lambda pair: pair[0])
        level, previous = max(level, error), key
    return best


def ill_conditioned(trial: Trial, sides: list[int], error: float, unit: float) -> list[Cause]:
    factor, where = _amplifier(trial, sides[-1], unit)
    if len(sides) == 1 and factor < _TELLING:
        return []
    who = "both routes are" if len(sides) == 2 else f"{trial.names[sides[0]]} is"
    message = f"{who} far from the float64 gradient, with {digits_text(error)}."
    if factor > 2:
        message += f" The relative error grows most, {factor:,.0f}-fold, in {where}."
    else:
        where = "the sums that form the parameters' gradients"
    remedy = (
        "Use a wider dtype or a stabler formula there. Typical culprits are normalising over very "
        "few values and subtracting nearly equal numbers. No summation method helps."
    )
    return [Cause("ill_conditioned", where, message, remedy)]
