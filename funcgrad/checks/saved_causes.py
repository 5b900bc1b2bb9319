"""The causes that saved gradients can show: a constant factor, and a missing gradient.

Without replays, rounding is still in the numbers, so a finding must stand well clear of it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from funcgrad.checks.files.precision import sample_of
from funcgrad.checks.files.read import GradientFile
from funcgrad.judge.evidence import Evidence
from funcgrad.judge.measure import combined, distance, flat, sketch
from funcgrad.judge.rules import SINGLE, mismatched
from funcgrad.report.data import Cause
from funcgrad.report.tables import listing

Files = Sequence[GradientFile]
Finding = tuple[Cause, list[str]]
"""A cause, and the parameters that it covers."""


@dataclass(frozen=True)
class Fit:
    """The least-squares fit of B = factor * A."""

    factor: float
    residual: float
    """Relative to |B|."""
    varied: bool
    """Whether there are enough different values that no accident would make them fit."""

    @property
    def whole(self) -> int | None:
        """n, if the factor is n or 1/n for a whole number above 1."""
        size = max(abs(self.factor), 1 / abs(self.factor))
        close = abs(size - round(size)) <= size * max(self.residual, 4 * SINGLE)
        return round(size) if close and 1.5 < size < 2**20 else None


def replayed_causes(evidence: Evidence, replays: Files) -> list[Finding]:
    """Why the replays differ."""
    wrong = mismatched(evidence)
    lost = [[n for n in wrong if not evidence.figures[n].replay_norms[side]] for side in (0, 1)]
    rest = [name for name in wrong if all(evidence.figures[name].replay_norms)]
    fit = fit_factor(replays, rest)
    if (
        fit
        and (fit.varied or fit.whole)
        and fit.residual < min(1e-6, abs(1 - 1 / fit.factor) / 100)
    ):
        return [*_missing(lost), _scale(fit, rest, len(rest) == len(evidence.figures))]
    return _missing(lost)


def proven_causes(evidence: Evidence, files: Files) -> list[Finding]:
    """What no rounding could have done to the gradients as they were computed."""
    figures, unit = evidence.figures, max(SINGLE, *evidence.units)
    # A gradient that is zero on paper comes out as noise, small beside the model's largest.
    floor = math.sqrt(unit) * max(max(f.norms) for f in figures.values())
    real = [name for name, f in figures.items() if max(f.norms) > floor]
    lost = [[name for name in real if _is_lost(evidence, name, side, unit)] for side in (0, 1)]
    findings = _missing(lost)
    shared = [name for name, f in figures.items() if all(f.norms)]
    if set(shared).isdisjoint(real):
        return findings
    if (fit := fit_factor(files, shared)) and is_clear(fit, unit):
        # Few values prove a factor only if it is a round one, and they are too large for noise.
        large = (
            unit == SINGLE and min(max(figures[n].norms[s] for n in shared) for s in (0, 1)) > 0.01
        )
        if fit.varied or (fit.whole and large):
            return [*findings, _scale(fit, shared, len(shared) == len(figures))]
    local = {name: fit_factor(files, [name]) for name in real if figures[name].gap}
    scaled = [name for name, fit in local.items() if fit and fit.varied and is_clear(fit, unit)]
    if (fit := fit_factor(files, scaled)) and is_clear(fit, unit):
        findings.append(_scale(fit, scaled, everywhere=False))
    return findings


def _is_lost(evidence: Evidence, name: str, side: int, unit: float) -> bool:
    f = evidence.figures[name]
    # Zeros may be an underflow instead, in half precision or where the true values are small.
    zeroed = not f.norms[side] and unit == SINGLE and f.gap > 1e-3 * math.sqrt(f.size)
    return zeroed or name in evidence.absent[side]


def is_clear(fit: Fit, unit: float) -> bool:
    """Whether the factor is constant to within rounding, and much further from 1 than rounding."""
    constant = fit.residual <= min(0.05, max(1e-3, 16 * unit))
    return constant and abs(fit.factor - 1) > max(2e-3, 16 * unit, 20 * fit.residual)


def fit_factor(files: Files, names: Sequence[str]) -> Fit | None:
    pairs = [(files[0].grads[name], files[1].grads[name]) for name in names]
    both = [(a, b) for a, b in pairs if a is not None and b is not None]
    if not both:
        return None
    x, y = (torch.cat([sketch(pair[side]) for pair in both]) for side in (0, 1))
    norm_x, norm_y = distance(x), distance(y)
    if not norm_x or not norm_y:
        return None
    factor = float((x / norm_x) @ (y / norm_y)) * norm_y / norm_x
    if not 1e-300 < abs(factor) < math.inf:
        return None
    # The sketches give the factor, but only the whole tensors can prove it.
    residual = combined(distance(factor * flat(a).double(), b) for a, b in both)
    norm = combined(distance(b) for _, b in both)
    sizes = torch.cat([sample_of(a) for a, _ in both]).abs()
    return Fit(factor, residual / norm, len(sizes[sizes > sizes.max() / 100].unique()) >= 4)


def _scale(fit: Fit, names: list[str], everywhere: bool) -> Finding:
    shown = min(7, max(2, round(-math.log10(max(fit.residual, 1e-9)))))
    message = f"B is {fit.factor:.{shown}g} times A"
    if fit.whole and abs(fit.factor) < 1:
        message += f", which is {'-' if fit.factor < 0 else ''}1/{fit.whole}"
    remedy = (
        f"Look for a sum in place of a mean, or a loss scale, over {fit.whole} micro-batches, "
        "samples or ranks."
        if fit.whole
        else "Look for a different divisor, loss weight, loss scale or gradient clipping."
    )
    where = "every parameter" if everywhere else listing(names)
    return Cause("scale", where, f"{message}.", remedy), names


def _missing(lost: Sequence[list[str]]) -> list[Finding]:
    remedy = "Look for detach(), no_grad, a frozen parameter or an unused branch in {}."
    return [
        (
            Cause(
                "missing_gradient",
                listing(names),
                f"{has} has a gradient where {lacks} has none.",
                remedy.format(lacks),
            ),
            names,
        )
        for names, lacks, has in zip(lost, "AB", "BA", strict=True)
        if names
    ]
