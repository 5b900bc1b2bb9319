"""The routes drew different random numbers."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from funcgrad.causes.inquiry import Inquiry
from funcgrad.judge.draws import RANDOM_OPS, drawn
from funcgrad.report.data import Cause
from funcgrad.state.private import TorchDispatchMode, op_name

_REMEDY = (
    "Compare with the randomness off (model.eval(), or dropout at 0), or draw the numbers once and "
    "give them to both routes. Different masks alone are no bug in training."
)


class _Expectations(TorchDispatchMode):
    """Replaces each draw by a constant, which for dropout's mask means no dropout."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = op_name(func).removesuffix("_like").rstrip("_")
        if op_name(func) not in RANDOM_OPS:
            return result
        draw = drawn(func, result)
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
    """The cause, and the inquiry with the randomness switched off."""
    names = inquiry.trial.names
    draws = [trace.ops.draws for trace in inquiry.traces]
    marks = [{mark for _, mark, _ in side} for side in draws]
    odd = [(s, d) for s in (1, 0) for d in draws[s] if d[1] not in marks[1 - s]]
    if not odd:
        # The same numbers, used in another order, are different numbers too.
        orders = [list(dict.fromkeys(mark for _, mark, _ in side)) for side in draws]
        users = [[place.module for place, _, late in side if not late] for side in draws]
        if orders[0] == orders[1] and (users[0] == users[1] or None in users[0] + users[1]):
            return _python_randomness(inquiry), inquiry
        odd = [(1, draws[1][0])]
    calm = inquiry.under(_Expectations)
    if not any(
        calm.apart(before, after) for before, after in zip(inquiry.grads, calm.grads, strict=True)
    ):
        return [], inquiry  # A shuffle, say: the numbers do not matter.
    side, (place, _, in_backward) = odd[0]
    outcome = "a gap remains" if calm.open else "the routes agree"
    if in_backward:
        message = f"{names[side]} draws new random numbers when it recomputes its forward pass"
        remedy = "Restore the random state before recomputing: checkpoint(preserve_rng_state=True)."
    else:
        message, remedy = "the routes draw different random numbers", _REMEDY
    message = f"{message}. With the randomness switched off, {outcome}."
    return [Cause("randomness", str(place), message, remedy)], calm


def _python_randomness(inquiry: Inquiry) -> list[Cause]:
    if inquiry.traces[0].python_random == inquiry.traces[1].python_random:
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
