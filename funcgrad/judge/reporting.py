"""Turns evidence and a verdict into a `Report`."""

from __future__ import annotations

import math
from collections.abc import Sequence

from funcgrad.judge import rules
from funcgrad.judge.evidence import Evidence, Figures
from funcgrad.judge.measure import combined, ratio
from funcgrad.report.data import ParameterFigures, Report, Verdict
from funcgrad.report.tables import listing

REPLAYED = "both routes were run again entirely in float64, and compared parameter by parameter."


def digits(error: float, unit: float = rules.DOUBLE) -> float:
    """Correct decimal digits at a relative error, and no more than the dtype holds."""
    return max(0.0, -math.log10(max(error, unit)))


def digits_text(error: float) -> str:
    count = digits(error)
    return "no correct digit" if count < 0.5 else f"{count:.1f} correct digits"


def summary_of(verdict: Verdict, names: tuple[str, str], detail: str = "") -> str:
    both = f"{names[0]} and {names[1]}"
    return {
        Verdict.IDENTICAL: f"{both} agree bit for bit.",
        Verdict.ROUNDING: f"{both} differ only by rounding.",
        Verdict.PRECISION_LOSS: f"{both} are the same mathematics, but rounding {detail}.",
        Verdict.MISMATCH: f"{both} are different mathematics{detail}.",
        Verdict.NONFINITE: f"there is a NaN or an infinity in {detail}.",
        Verdict.INCONCLUSIVE: f"the evidence cannot tell whether {both} agree.",
    }[verdict]


def report_of(
    evidence: Evidence,
    verdict: Verdict,
    names: tuple[str, str],
    basis: str = REPLAYED,
    notes: Sequence[str] = (),
) -> Report:
    figures = evidence.figures.values()
    measured = evidence.replay_dtype is not None
    allowed = rules.allowances(evidence) if measured else {}
    rows = {
        name: _row(f, allowed.get(name), evidence, verdict) for name, f in evidence.figures.items()
    }
    norm = max(combined(f.norms[side] for f in figures) for side in (0, 1))
    replay_norm = max(evidence.replay_norm(0), evidence.replay_norm(1))
    return Report(
        verdict,
        summary_of(verdict, names, _detail(evidence, verdict, names)),
        basis,
        rows,
        notes=(*notes, *_notes(evidence, verdict, names)),
        gap=ratio(combined(f.gap for f in figures), norm),
        replay_gap=ratio(combined(f.replay_gap for f in figures), replay_norm)
        if evidence.replayed
        else None,
        rounding=ratio(evidence.error(0) + evidence.error(1), norm) if evidence.replayed else None,
    )


def _row(f: Figures, allowed: float | None, evidence: Evidence, whole: Verdict) -> ParameterFigures:
    norm, replay_norm = max(f.norms) if f.finite else sum(f.norms), max(f.replay_norms)
    error = ratio(max(f.errors), replay_norm)
    if not f.finite:
        verdict = Verdict.NONFINITE
    elif whole is Verdict.MISMATCH and allowed is not None and f.replay_gap > allowed:
        verdict = Verdict.MISMATCH
    elif whole is Verdict.PRECISION_LOSS and _shares_damage(f, evidence):
        verdict = Verdict.PRECISION_LOSS
    elif f.gap == 0:
        verdict = Verdict.IDENTICAL
    elif allowed is None or whole is Verdict.INCONCLUSIVE:
        verdict = Verdict.INCONCLUSIVE
    else:
        verdict = Verdict.ROUNDING
    return ParameterFigures(
        norm,
        f.gap,
        ratio(f.gap, norm),
        ratio(f.replay_gap, replay_norm) if evidence.replayed else None,
        None if allowed is None else ratio(allowed, replay_norm),
        digits(error, min(evidence.units)) if evidence.replayed and (norm or replay_norm) else None,
        verdict,
    )


def _shares_damage(f: Figures, evidence: Evidence) -> bool:
    norm = max(f.replay_norms)
    if rules.zero_on_paper(norm, max(f.errors), max(evidence.units)):
        return max(f.errors) > rules.RUINED * evidence.replay_norm(0) / 2
    errors = [ratio(error, norm) for error in f.errors]
    return any(rules.is_damaged(errors[s], errors[1 - s], evidence.units[s]) for s in (0, 1))


def _detail(evidence: Evidence, verdict: Verdict, names: tuple[str, str]) -> str:
    if verdict is Verdict.NONFINITE:
        figures = evidence.figures.values()
        bad = [
            n for s, n in enumerate(names) if not all(math.isfinite(f.norms[s]) for f in figures)
        ]
        return " and in ".join(bad)
    if verdict is Verdict.MISMATCH:
        count, total = len(rules.mismatched(evidence)), len(evidence.figures)
        return f", in {count} of {total} gradients" if count < total else ""
    if verdict is not Verdict.PRECISION_LOSS:
        return ""
    sides, errors = rules.damaged_sides(evidence), rules.relative_errors(evidence)
    who = "both" if len(sides) == 2 else names[sides[0]]
    worst = max(errors[side] for side in sides)
    if not any(rules.is_damaged(errors[s], errors[1 - s], evidence.units[s]) for s in sides):
        return f"has ruined some parameters' gradients in {who}"
    return f"has left {digits_text(worst)} in {who}"


def _notes(evidence: Evidence, verdict: Verdict, names: tuple[str, str]) -> list[str]:
    notes = []
    if idle := [n for n in evidence.figures if n in evidence.absent[0] & evidence.absent[1]]:
        notes.append(f"Neither route gives a gradient to {listing(idle)}.")
    if not any(max(f.norms + f.replay_norms) for f in evidence.figures.values()):
        notes.append("Every gradient is zero, so this batch proves little.")
    if not verdict.ok or not evidence.replayed:
        return notes
    for side in (0, 1):
        if only := sorted(evidence.absent[side] - evidence.absent[1 - side]):
            notes.append(
                f"In {names[side]}, .grad is None instead of zero for {listing(only)}. "
                "Optimizers skip such a parameter, weight decay and momentum included."
            )
    norm = evidence.replay_norm(0)
    figures = evidence.figures.values()
    if combined(f.replay_gap for f in figures) > max(
        1e-10 * norm, 100 * combined(sum(f.noise) for f in figures), evidence.error(0) * 1e-4
    ):
        notes.append(
            "A small gap stays in float64. It is no more than constants or data cause that were "
            "rounded beforehand, so a bug of that size would pass too."
        )
    if (error := max(rules.relative_errors(evidence))) > rules.RUINED:
        notes.append(f"Both have {digits_text(error)}: they share the same rounding errors.")
    return notes
