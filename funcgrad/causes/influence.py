"""Measures how far a change of sample 0 spreads through one run of a route."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from funcgrad.replay.observers.activations import Activations

_COMPARED = 256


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


def change_of_others(
    before: Activations, after: Activations, label: str, n: int
) -> tuple[float, float]:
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


def influence_of(
    before: Activations, after: Activations, label: str, tolerance: float
) -> Influence | None:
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
