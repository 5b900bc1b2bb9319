"""What remains of a mismatch, and the test that every explanation must pass."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from funcgrad.judge import rules, unreplayed
from funcgrad.judge.allowances import SINGLE, allowances
from funcgrad.judge.hearing import Judgement
from funcgrad.replay.observers.trace import UNOBSERVED, Trace
from funcgrad.runs.finding import Finding
from funcgrad.runs.measure import Sketches, combined, distance
from funcgrad.runs.ratio import ratio
from funcgrad.runs.request import Intervention, Request
from funcgrad.runs.run import SIDES, Pair, Run, Unavailable


def scaled(grads: Sketches, factor: float) -> Sketches:
    return {name: g * factor for name, g in grads.items()}


@dataclass(frozen=True, eq=False)
class Remainder:
    """`grads` and `losses` are the two routes', with every cause found so far taken out."""

    judgement: Judgement
    pair: Pair
    allowances: Mapping[str, float]
    names: tuple[str, ...]
    """The parameters that are still in question."""
    traces: tuple[Trace, ...]
    finals: tuple[Sketches, ...]
    """The gradients of the traced runs."""
    grads: tuple[Sketches, ...]
    factors: tuple[float | None, ...] = (None, None)
    """For each route, `.grad` over what backward delivered, where that is one number."""
    losses: tuple[float | None, ...] = (None, None)
    findings: tuple[Finding, ...] = ()

    @staticmethod
    def of(judgement: Judgement) -> Remainder:
        evidence = judgement.evidence
        if rules.is_bare(evidence):
            slack = unreplayed.slack(max(SINGLE, evidence.unit))
            names = rules.mismatched(evidence)
            allowed = {name: slack * f.norm for name, f in evidence.figures.items()}
        else:
            names, allowed = list(evidence.figures), allowances(evidence)
        return Remainder(judgement, judgement.pair, allowed, tuple(names), (), (), ()).under()

    def under(self, *interventions: Intervention) -> Remainder:
        """Both routes traced afresh, with these interventions too."""
        rest = replace(self, pair=self.pair.under(*interventions))
        try:
            runs = [rest.rerun(side, observers=("trace",)) for side in SIDES]
        except Unavailable:
            if interventions:
                raise
            runs = list(self.judgement.runs)
        traces = tuple(run.observed.get("trace", UNOBSERVED) for run in runs)
        finals = tuple(run.sketches for run in runs)
        rest = replace(rest, traces=traces, finals=finals, grads=finals)
        factors = tuple(rest._factor(side) for side in SIDES)
        return replace(rest, factors=factors, losses=tuple(map(_loss, traces, factors)))

    def _factor(self, side: int) -> float | None:
        delivered, final = self.traces[side].delivered, self.finals[side]
        if delivered is None:
            return None
        return self.factor(delivered, final) if self.apart(delivered, final) else 1.0

    def rerun(self, side: int, *interventions: Intervention, observers: Sequence[str] = ()) -> Run:
        request = Request(self.judgement.precision, observers=tuple(observers))
        return self.pair.run(side, request.under(*interventions))

    def with_side(self, side: int, **values: Any) -> Remainder:
        """With other `grads`, `losses` or `factors` for one route."""
        changes: dict[str, Any] = {
            key: tuple(value if s == side else getattr(self, key)[s] for s in SIDES)
            for key, value in values.items()
        }
        return replace(self, **changes)

    def removed(self, *findings: Finding) -> Remainder:
        """With findings whose removal has led to this remainder."""
        remaining = self.gap(self.grads[0], self.grads[1])
        return self.located(*(replace(finding, remaining=remaining) for finding in findings))

    def located(self, *findings: Finding) -> Remainder:
        return replace(self, findings=(*self.findings, *findings))

    def given_up(self) -> Remainder:
        """For a cause that cannot be taken out, behind which nothing more can be told."""
        return replace(self, names=())

    def roles(self, side: int) -> dict[str, Any]:
        return {"route": self.pair.names[side], "other": self.pair.names[1 - side]}

    def allowed(self, name: str, norm: float = 0.0) -> float:
        """The judge's allowance, grown with the gradient if an explanation has rescaled it."""
        before = self.judgement.evidence.figures[name].norm
        return self.allowances[name] * (max(1.0, norm / before) if before else 1.0)

    def apart(self, a: Sketches, b: Sketches, names: Iterable[str] | None = None) -> list[str]:
        """The parameters in which `a` and `b` differ by more than rounding."""
        return [
            name
            for name in (self.names if names is None else names)
            if not distance(a[name], b[name])
            <= self.allowed(name, max(distance(a[name]), distance(b[name])))
        ]

    @cached_property
    def open(self) -> list[str]:
        if rules.is_bare(self.judgement.evidence) and self.grads is self.finals:
            return list(self.names)
        return self.apart(self.grads[0], self.grads[1])

    @property
    def outcome(self) -> str:
        return "not closed" if self.open else "closed"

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

    @cached_property
    def tolerance(self) -> float:
        """The relative difference from which losses and activations count as different."""
        evidence = self.judgement.evidence
        if self.judgement.precision != "float64" or evidence.kernels:
            return 64 * (evidence.unit if evidence.kernels else evidence.precision or evidence.unit)
        a, b = self.grads
        gaps = [ratio(distance(a[k], b[k]), max(distance(a[k]), distance(b[k]))) for k in self.open]
        return min(8 * SINGLE, max(1e-11, 1e-4 * max(gaps, default=1.0)))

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


Search = Callable[[Remainder], Remainder]
"""Looks for one kind of cause. It returns its argument if it finds none."""


def _loss(trace: Trace, factor: float | None) -> float | None:
    values = [p.loss for p in trace.passes if p.loss is not None]
    if trace.delivered is None or not values:
        return None
    return sum(values) * (factor or 1.0)
