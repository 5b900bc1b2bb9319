"""Measures how far a change of sample 0 spreads through one run of a route."""

from __future__ import annotations

from collections import defaultdict
from contextlib import AbstractContextManager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from funcgrad.causes.module_log import observing
from funcgrad.judge.trial import Context, Trial
from funcgrad.pytorch.private import running_node, unobserved

_MARKS, _COMPARED = 4, 256


class Run:
    """Each module's input, output and output gradient at its first call, and marks of all calls."""

    def __init__(
        self, trial: Trial, side: int, dtype: torch.dtype | None, *contexts: Context
    ) -> None:
        self._model = trial.model
        trial.run(side, dtype, *contexts, self._start)

    def _start(self) -> AbstractContextManager[None]:
        self.inputs: dict[str, Tensor] = {}
        self.outputs: dict[str, Tensor] = {}
        self.grads: dict[str, Tensor] = {}
        self._calls: dict[str, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        return observing(self._model, self._before, self._after)

    def _before(self, label: str, x: Tensor) -> None:
        if label not in self.inputs:
            self.inputs[label] = x.detach().clone()

    def _after(self, label: str, out: Tensor) -> None:
        if label not in self.outputs:
            self.outputs[label] = out.detach().clone()
        if out.requires_grad:
            marks = _marks(out)
            calls = self._calls[label]
            calls.append((marks, torch.zeros_like(marks)))
            first = len(calls) == 1 and running_node() is None
            out.register_hook(partial(self._arrive, label, calls[-1][1], first))

    def _arrive(self, label: str, marks: Tensor, first: bool, grad: Tensor | None) -> None:
        if grad is not None:
            with unobserved():
                marks += _marks(grad)
                if first:
                    self.grads[label] = grad + self.grads.get(label, 0)

    def rows(self, label: str) -> tuple[Tensor, Tensor] | None:
        """For every row of every call: marks of the output, and of its gradient."""
        if not self._calls[label]:
            return None
        outputs, grads = zip(*self._calls[label], strict=True)
        return torch.cat(outputs), torch.cat(grads)


def _marks(tensor: Tensor) -> Tensor:
    """A few numbers for each row, by which it is known again."""
    rows = tensor.detach().reshape(len(tensor), -1).cpu().double().nan_to_num(0, 0, 0)
    steps = torch.arange(1, rows.shape[1] * _MARKS + 1, dtype=torch.float64, device="cpu")
    return rows @ steps.square().sin().view(-1, _MARKS)


def spreads(a: Tensor | None, b: Tensor | None, n: int, tolerance: float) -> bool:
    """Whether changing one of `n` samples changed more than that sample's share of a tensor."""
    if a is None or b is None or a.shape != b.shape or not a.ndim:
        return False
    a, b = (t.abs().double() if t.is_complex() else t.double().nan_to_num(0, 0, 0) for t in (a, b))
    changed = (a - b).abs() > tolerance * a.abs().max()
    if a.shape[0] == n and n not in a.shape[1:]:
        return int(changed.reshape(n, -1).any(1).sum()) > 1
    return (
        any(size % n == 0 for size in a.shape) and float(changed.double().mean()) > (1 + 1 / n) / 2
    )


def change_of_others(before: Run, after: Run, label: str, n: int) -> tuple[float, float]:
    """The factor by which the other samples' gradients changed, and the share that it leaves."""
    a, b = before.grads.get(label), after.grads.get(label)
    if a is None or b is None or a.shape != b.shape or len(a) != n or n in a.shape[1:-1]:
        return 1.0, 0.0
    # A route that shuffles puts sample 0 elsewhere. Its own output shows where.
    others = (before.outputs[label] == after.outputs[label]).reshape(n, -1).all(1)
    others[0] = False
    a, b = a[others].flatten().double(), b[others].flatten().double()
    if not (a.any() and b.any()):
        return 1.0, 0.0
    factor = (a @ b) / (a @ a)
    return float(factor), float((b - a * factor).norm() / b.norm())


class Influence(NamedTuple):
    marks: Tensor
    """Of the rows whose outputs stayed as they were."""
    reached: Tensor
    """Which of those rows' gradients changed even so."""


def influence_of(before: Run, after: Run, label: str, tolerance: float) -> Influence | None:
    old, new = before.rows(label), after.rows(label)
    if old is None or new is None or old[0].shape != new[0].shape:
        return None
    moved, reached = (
        (a - b).abs().amax(1) > tolerance * a.abs().max() for a, b in zip(old, new, strict=True)
    )
    return None if moved.all() else Influence(old[0][~moved], reached[~moved])


def influences_differ(a: Influence, b: Influence, tolerance: float) -> bool | None:
    """Whether a row of both routes is reached in only one. None if no reached row is in both."""
    common = False
    for mine, theirs in ((a, b), (b, a)):
        rows = mine.marks[mine.reached]
        rows = rows[:: 1 + len(rows) // _COMPARED]
        same = torch.cdist(rows, theirs.marks, p=torch.inf) <= tolerance * mine.marks.abs().max()
        # A route may compute a row twice, for two losses.
        if (same.any(1) & ~(same & theirs.reached).any(1)).any():
            return True
        common |= bool(same.any())
    return False if common else None
