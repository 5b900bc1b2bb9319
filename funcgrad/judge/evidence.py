"""The measurements that a verdict rests on. A and B are the gradients, A' and B' their replays."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import torch

from funcgrad.judge.measure import Grads, combined, distance


@dataclass
class Figures:
    """Absolute L2 norms for one parameter. Lists have an entry for each route."""

    norms: list[float]
    gap: float
    """|A - B|"""
    size: int
    errors: list[float] = field(default_factory=lambda: [0.0, 0.0])
    """|A - A'| and |B - B'|"""
    replay_norms: list[float] = field(default_factory=lambda: [0.0, 0.0])
    replay_gap: float = 0.0
    """|A' - B'|"""
    noise: list[float] = field(default_factory=lambda: [0.0, 0.0])
    """How far nudging the inputs by a rounding error moves each replay."""
    data_noise: float = 0.0
    """How far A' - B' moves when only data and constants move by a working rounding error."""

    @property
    def finite(self) -> bool:
        return all(map(math.isfinite, self.norms))


@dataclass
class Evidence:
    """Filled step by step, so that the four gradients need not be in memory at once."""

    figures: dict[str, Figures]
    identical: bool
    units: list[float]
    """Each route's unit roundoff."""
    absent: list[set[str]]
    """For each route, the parameters whose `.grad` is None."""
    replay_dtype: torch.dtype | None = None
    """float64 for a true replay. Otherwise the "replays" only differ from A and B by widening."""
    leaked: bool = False

    @classmethod
    def of(cls, a: Grads, b: Grads, unit: float) -> Evidence:
        figures = {}
        for name in a:
            x, y = a[name], b[name]
            size = max(g.numel() if g is not None else 0 for g in (x, y))
            figures[name] = Figures([distance(x), distance(y)], distance(x, y), size)
        absent = [{name for name, g in grads.items() if g is None} for grads in (a, b)]
        if len(absent[0] & absent[1]) == len(figures):
            raise ValueError(
                "neither route left a gradient in any parameter of model, so there is nothing to "
                "compare. Call backward() on a loss of the model that the route is given, and do "
                "not clear .grad afterwards."
            )
        identical = absent[0] == absent[1] and not any(f.gap for f in figures.values())
        return cls(figures, identical, [unit, unit], absent)

    def add_replay(self, side: int, working: Grads, replay: Grads) -> None:
        for name, figures in self.figures.items():
            figures.errors[side] = distance(working[name], replay[name])
            figures.replay_norms[side] = distance(replay[name])

    def add_replay_gap(self, a: Grads, b: Grads, dtype: torch.dtype) -> None:
        self.replay_dtype = dtype
        for name, figures in self.figures.items():
            figures.replay_gap = distance(a[name], b[name])

    @property
    def replayed(self) -> bool:
        return self.replay_dtype == torch.float64

    def error(self, side: int) -> float:
        return combined(f.errors[side] for f in self.figures.values())

    def replay_norm(self, side: int) -> float:
        return combined(f.replay_norms[side] for f in self.figures.values())
