"""From measurements to verdicts.

    A - B  =  (A - A')  +  (A' - B')  +  (B' - B)
              A's rounding   the bug    B's rounding

Rounding shrinks with the unit roundoff and a bug does not, so the middle term decides.
"""

from __future__ import annotations

import torch

from funcgrad.judge.evidence import Evidence, Figures
from funcgrad.judge.measure import combined, ratio, unit_roundoff
from funcgrad.report.data import Verdict

SINGLE, DOUBLE = 2.0**-24, 2.0**-53
RUINED = 0.1
"""A route this far from its own replay has lost its precision, whatever the other does."""
_NOTICEABLE = 1e-3
_WORSE = 8
_MARGIN = 1000


def allowances(evidence: Evidence) -> dict[str, float]:
    """For each parameter, the largest |A' - B'| that is still rounding."""
    assert evidence.replay_dtype is not None
    unit = max(evidence.units)
    top = max(max(f.replay_norms) for f in evidence.figures.values())
    result = {}
    for name, f in evidence.figures.items():
        norm, error = max(f.replay_norms), sum(f.errors)
        if not evidence.replayed:
            # The routes' own rounding is still in the gap, and only nudging measures it.
            # Few entries give a rougher estimate of it.
            margin = 3 if f.size >= 16 else 8
            result[name] = margin * (sum(f.noise) + 2 * unit_roundoff(evidence.replay_dtype) * norm)
            continue
        expected = _MARGIN * error * DOUBLE / unit + 100 * sum(f.noise)
        # Constants made in float32 differ by a rounding, which the gradient may amplify.
        constants = 4 * SINGLE * norm + (error * min(1, SINGLE / unit) if evidence.leaked else 0)
        # What cancels to zero on paper leaves noise in proportion to the terms that cancelled.
        cancelled = 64 * DOUBLE * top if error > norm / 2 or unit == DOUBLE else 0
        result[name] = expected + constants + cancelled + 3 * f.data_noise
    return result


def mismatched(evidence: Evidence) -> list[str]:
    allowed = allowances(evidence)
    return [name for name, f in evidence.figures.items() if f.replay_gap > allowed[name]]


def doubtful(evidence: Evidence) -> bool:
    """Whether a mismatch is so small that the replay's own noise should be measured first."""
    top = max(max(f.replay_norms) for f in evidence.figures.values())
    suspects = [evidence.figures[name] for name in mismatched(evidence)]
    if not evidence.replayed:
        return any(f.replay_gap < RUINED * max(f.replay_norms) for f in suspects)
    return any(
        f.replay_gap < max(10 * _MARGIN * sum(f.errors) * DOUBLE / SINGLE, 2.0**-36 * top)
        for f in suspects
    )


def replay_strays(evidence: Evidence) -> bool:
    """Whether the replays are far apart where the routes are not, as after a branch on dtype."""
    figures = evidence.figures.values()
    gap, replay_gap = combined(f.gap for f in figures), combined(f.replay_gap for f in figures)
    norm = min(evidence.replay_norm(0), evidence.replay_norm(1))
    floor = max(32 * max(evidence.units), RUINED / 10) * norm
    return replay_gap > max(8 * gap, floor) and min(map(evidence.error, (0, 1))) < RUINED * norm


def within_working_precision(evidence: Evidence) -> bool:
    """Whether a mismatch is small enough to come from data that were rounded before the check."""
    suspects = [evidence.figures[name] for name in mismatched(evidence)]
    unit = max(*evidence.units, SINGLE)
    return all(f.replay_gap < 30 * (sum(f.errors) + unit * max(f.replay_norms)) for f in suspects)


def zero_on_paper(norm: float, error: float, unit: float) -> bool:
    """Whether the replay is itself only noise, so that no digit was there to lose."""
    return norm <= _MARGIN * error * DOUBLE / max(unit, SINGLE)


def relative_errors(evidence: Evidence) -> list[float]:
    norm = max(evidence.replay_norm(0), evidence.replay_norm(1))
    errors = [evidence.error(0), evidence.error(1)]
    all_zeros = not any(max(f.norms) for f in evidence.figures.values())
    if zero_on_paper(norm, max(errors), max(evidence.units)) or (
        all_zeros and not flushed(evidence, 0)
    ):
        return [0.0, 0.0]
    return [ratio(error, norm) for error in errors]


def is_damaged(error: float, other: float, unit: float, factor: float = _WORSE) -> bool:
    return error > RUINED or error > max(_NOTICEABLE, factor * other, factor * unit)


def _locally_damaged(f: Figures, side: int) -> bool:
    """One route has lost a parameter that the other gets right. Few entries prove too little."""
    norm = max(f.replay_norms)
    telling = f.size >= 8 or f.norms[side] == 0
    return (
        telling
        and f.errors[side] > norm / 2 > 0
        and f.errors[1 - side] < norm / 50
        and f.replay_gap < norm / 50
    )


def flushed(evidence: Evidence, side: int) -> list[str]:
    """The parameters whose gradient is all zeros, though the replay finds one that counts."""
    top = max(f.replay_norms[side] for f in evidence.figures.values())
    # Outside float16's narrow range, a tiny gradient is only zero where a function has saturated.
    counts = 1e-12 if evidence.units[side] == unit_roundoff(torch.float16) else 1e-5
    return [
        name
        for name, f in evidence.figures.items()
        if f.norms[side] == 0
        and f.replay_norms[side] > max(counts * top, 10 * f.noise[side], 10 * f.replay_gap)
        and (f.size >= 8 or not any(g.norms[side] for g in evidence.figures.values()))
    ]


def damaged_sides(evidence: Evidence) -> list[int]:
    errors = relative_errors(evidence)
    return [
        side
        for side in (0, 1)
        if is_damaged(errors[side], errors[1 - side], evidence.units[side])
        or flushed(evidence, side)
        or any(_locally_damaged(f, side) for f in evidence.figures.values())
    ]


def verdict_of(evidence: Evidence) -> Verdict:
    if not all(f.finite for f in evidence.figures.values()):
        return Verdict.NONFINITE
    if evidence.replay_dtype is not None and mismatched(evidence):
        return Verdict.MISMATCH
    if evidence.identical and not flushed(evidence, 0):
        return Verdict.IDENTICAL
    if evidence.replay_dtype is None:
        return Verdict.INCONCLUSIVE
    if damaged_sides(evidence):
        return Verdict.PRECISION_LOSS
    blind = combined(allowances(evidence).values()) > 5 * RUINED * evidence.replay_norm(0)
    return Verdict.INCONCLUSIVE if blind and not evidence.replayed else Verdict.ROUNDING
