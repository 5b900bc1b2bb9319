"""Observed replays of both routes, and the test that every explanation must pass."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from funcgrad.causes.backward_log import BackwardLog, Pass, Sketches, visible_backward
from funcgrad.causes.module_log import ModuleLog
from funcgrad.causes.op_log import OpLog
from funcgrad.causes.replicas import Replicas
from funcgrad.judge import rules
from funcgrad.judge.evidence import Evidence
from funcgrad.judge.measure import combined, distance, ratio, sketches, unit_roundoff
from funcgrad.judge.trial import SIDES, Context, Trial
from funcgrad.pytorch.source import Locator
from funcgrad.state.randomness import RandomState


@dataclass
class Trace:
    """One observed replay."""

    backward: BackwardLog
    modules: ModuleLog
    ops: OpLog
    final: Sketches = field(default_factory=dict)
    python_random: bytes = b""

    @property
    def passes(self) -> list[Pass]:
        return self.backward.passes if self.backward.complete else []

    @property
    def delivered(self) -> Sketches | None:
        """What `.grad` would be had nothing but backward written to it."""
        arrived = [p for p in self.passes if p.arrived]
        return mix(arrived, [1.0] * len(arrived)) if arrived else None


def observe(trial: Trial, side: int, dtype: torch.dtype | None, by_term: bool = False) -> Trace:
    traces = []

    @contextmanager
    def watch() -> Iterator[None]:
        locator, replicas = Locator(trial.model), Replicas(trial.model, trial.params)
        backward = BackwardLog(trial.params, locator, replicas, by_term)
        trace = Trace(backward, ModuleLog(trial.model), OpLog(locator))
        traces.append(trace)
        with (
            locator.following(),
            replicas.watching(),
            trace.modules.watching(),
            trace.backward,
            trace.ops,
            visible_backward(),
        ):
            yield
        trace.python_random = RandomState().python_fingerprint()

    grads = trial.run(side, dtype, watch).grads
    traces[-1].final = sketches(grads, trial.params)
    return traces[-1]


def mix(parts: Sequence[Pass], weights: Iterable[float]) -> Sketches:
    vector = torch.tensor(list(weights), dtype=torch.float64, device="cpu")
    return {
        name: vector @ torch.stack([p.delivered[name] for p in parts])
        for name in parts[0].delivered
    }


def scaled(grads: Sketches, factor: float) -> Sketches:
    return {name: g * factor for name, g in grads.items()}


class Inquiry:
    """`grads` and `losses` are the two routes', with every cause found so far taken out."""

    def __init__(
        self, trial: Trial, evidence: Evidence, names: Iterable[str] | None = None
    ) -> None:
        self.trial, self._evidence = trial, evidence
        self.dtype = (
            evidence.replay_dtype
            if evidence.replay_dtype != trial.dtype or evidence.replayed
            else None
        )
        self._allowed = rules.allowances(evidence)
        self.names = list(trial.params if names is None else names)
        self.traces = [observe(trial, side, self.dtype) for side in SIDES]
        self.grads = [trace.final for trace in self.traces]
        self.factors = [self._factor(trace) for trace in self.traces]
        """For each route, `.grad` over what backward delivered, where that is one number."""
        self.losses = [self._loss(side) for side in SIDES]

    def _factor(self, trace: Trace) -> float | None:
        delivered = trace.delivered
        if delivered is None:
            return None
        return (
            1.0 if not self.apart(delivered, trace.final) else self.factor(delivered, trace.final)
        )

    def _loss(self, side: int) -> float | None:
        values = [p.loss for p in self.traces[side].passes if p.loss is not None]
        if self.traces[side].delivered is None:  # The passes could not be observed.
            return None
        return sum(values) * (self.factors[side] or 1.0) if values else None

    def under(self, *contexts: Context) -> Inquiry:
        """The inquiry again, with interventions in both routes."""
        trial = replace(self.trial, contexts=[*self.trial.contexts, *contexts])
        return Inquiry(trial, self._evidence, self.names)

    def rerun(self, side: int, *contexts: Context) -> Sketches:
        return sketches(self.trial.run(side, self.dtype, *contexts).grads, self.trial.params)

    def allowed(self, name: str, norm: float = 0.0) -> float:
        """The judge's allowance, grown with the gradient if an explanation has rescaled it."""
        before = max(self._evidence.figures[name].replay_norms)
        return self._allowed[name] * (max(1.0, norm / before) if before else 1.0)

    def apart(self, a: Sketches, b: Sketches, names: Iterable[str] | None = None) -> list[str]:
        """The parameters in which `a` and `b` differ by more than rounding."""
        return [
            name
            for name in (self.names if names is None else names)
            if not distance(a[name], b[name])
            <= self.allowed(name, max(distance(a[name]), distance(b[name])))
        ]

    @property
    def open(self) -> list[str]:
        return self.apart(self.grads[0], self.grads[1])

    def gap(self, a: Sketches, b: Sketches) -> float:
        norm = max(combined(distance(g[name]) for name in self.names) for g in (a, b))
        return ratio(combined(distance(a[name], b[name]) for name in self.names), norm)

    def vector(self, grads: Sketches, like: Sketches, names: Iterable[str] | None = None) -> Tensor:
        """One vector in which each parameter counts the same, and noise does not count."""
        norms = {name: distance(like[name]) for name in (self.names if names is None else names)}
        parts = [grads[k] / (norm + 1000 * self.allowed(k)) for k, norm in norms.items() if norm]
        return torch.cat(parts) if parts else torch.zeros(0, dtype=torch.float64, device="cpu")

    def factor(self, a: Sketches, b: Sketches, names: Sequence[str] | None = None) -> float | None:
        """c, if `b` is c times `a`. That proves nothing for a single number, which gives None."""
        x, y = self.vector(a, a, names), self.vector(b, a, names)
        if int(x.count_nonzero()) < 2 or not (c := float(x @ y / (x @ x))):
            return None
        # Compared at the size of the larger, where the allowance was measured.
        pair = (scaled(a, c), b) if abs(c) >= 1 else (a, scaled(b, 1 / c))
        return None if self.apart(*pair, names) else c

    @property
    def tolerance(self) -> float:
        """The relative difference from which losses and activations count as different."""
        if self.dtype != torch.float64:
            return 64 * unit_roundoff(self.dtype or self.trial.dtype)
        gaps = [self._relative_gap(name) for name in self.open]
        return min(8 * rules.SINGLE, max(1e-11, 1e-4 * max(gaps, default=1.0)))

    def _relative_gap(self, name: str) -> float:
        a, b = (grads[name] for grads in self.grads)
        return ratio(distance(a, b), max(distance(a), distance(b)))

    @property
    def losses_agree(self) -> bool | None:
        a, b = self.losses
        if a is None or b is None:
            return None
        # Losses of either sign may cancel, and the noise is that of the terms.
        size = sum(
            abs((p.loss or 0.0) * (factor or 1.0))
            for trace, factor in zip(self.traces, self.factors, strict=True)
            for p in trace.passes
        )
        return abs(a - b) <= self.tolerance * size / 2
