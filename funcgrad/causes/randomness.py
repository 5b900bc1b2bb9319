"""The routes drew different random numbers."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from funcgrad.causes.inquiry import Inquiry
from funcgrad.causes.op_log import Draw
from funcgrad.judge.draws import RANDOM_OPS, drawn, is_shuffle
from funcgrad.pytorch.private import TorchDispatchMode, op_name
from funcgrad.report.data import Cause

_REMEDY = (
    "Compare with the randomness off (model.eval(), or dropout at 0), or draw the numbers once and "
    "give them to both routes. Different masks alone are no bug in training."
)


class _Expectations(TorchDispatchMode):
    """Replaces each draw by a constant, which for dropout's mask means no dropout."""

    def __init__(self, shuffles: bool) -> None:
        super().__init__()
        self._shuffles = shuffles

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = op_name(func).removesuffix("_like").rstrip("_")
        if op_name(func) not in RANDOM_OPS:
            return result
        draw = drawn(func, result)
        if is_shuffle(func, draw) != self._shuffles:
            return result
        if name == "native_dropout":
            return args[0].clone(), draw.fill_(True)
        if name == "randperm":
            return draw.copy_(torch.arange(len(draw), device=draw.device))
        if name == "bernoulli":
            chance = args[1] if len(args) > 1 else 0.5 if func is _FAIR_COIN else args[0]
            return draw.copy_(chance) if isinstance(chance, Tensor) else draw.fill_(chance)
        if name == "normal" and op_name(func) == "normal":
            return draw.copy_(args[0]) if isinstance(args[0], Tensor) else draw.fill_(args[0])
        return draw.fill_(
            0 if name in ("randn", "normal") or not draw.is_floating_point() else 0.75
        )


_FAIR_COIN = torch.ops.aten.bernoulli_.float


@contextmanager
def _reseeded_python() -> Iterator[None]:
    random.seed(random.random())
    np.random.seed(random.getrandbits(32))
    yield


def randomness(inquiry: Inquiry) -> tuple[list[Cause], Inquiry]:
    """The causes, and the inquiry with the randomness switched off."""
    causes = []
    for shuffles in (False, True):
        odd = _first_odd(
            [[d for d in t.ops.draws if d.shuffle == shuffles] for t in inquiry.traces]
        )
        if odd is None or not inquiry.open:
            continue
        calm = inquiry.under(partial(_Expectations, shuffles))
        # A shuffle changes how any other bug turns out, so it is only blamed if it is the whole
        # gap.
        matters = not calm.open if shuffles else any(map(calm.apart, inquiry.grads, calm.grads))
        if matters:
            causes.append(_cause(inquiry.trial.names[odd[0]], odd[1], closed=not calm.open))
            inquiry = calm
    return causes + _python_randomness(inquiry), inquiry


def _first_odd(draws: list[list[Draw]]) -> tuple[int, Draw] | None:
    """A route, and a draw of it that the other route does not make, or uses elsewhere."""
    marks = [dict.fromkeys(draw.mark for draw in side) for side in draws]
    for side in (1, 0):
        if odd := [draw for draw in draws[side] if draw.mark not in marks[1 - side]]:
            return side, odd[0]
    users = [[draw.place.module for draw in side if not draw.in_backward] for side in draws]
    moved = users[0] != users[1] and None not in users[0] + users[1]
    return (1, draws[1][0]) if moved or list(marks[0]) != list(marks[1]) else None


def _cause(name: str, draw: Draw, closed: bool) -> Cause:
    message, remedy = "the routes draw different random numbers", _REMEDY
    if draw.in_backward:
        message = f"{name} draws new random numbers when it recomputes its forward pass"
        remedy = "Restore the random state before recomputing: checkpoint(preserve_rng_state=True)."
    outcome = "the routes agree" if closed else "a gap remains"
    message += f". With the randomness switched off, {outcome}."
    return Cause("randomness", str(draw.place), message, remedy)


def _python_randomness(inquiry: Inquiry) -> list[Cause]:
    if not inquiry.open or inquiry.traces[0].python_random == inquiry.traces[1].python_random:
        return []
    for side in (1, 0):
        if inquiry.apart(inquiry.grads[side], inquiry.rerun(side, _reseeded_python)):
            message = (
                "the routes draw different numbers from Python's or NumPy's generator, and the "
                f"gradient of {inquiry.trial.names[side]} changes with their seed."
            )
            inquiry.names = []  # This cannot be switched off, so nothing more can be told.
            return [Cause("randomness", "Python's random, or numpy.random", message, _REMEDY)]
    return []
