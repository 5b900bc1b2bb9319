"""A bug in code that only runs in the working dtype, where no replay can follow it."""

from __future__ import annotations

from dataclasses import replace

import torch

from funcgrad.judge.decide import Judgement
from funcgrad.judge.reporting import summary_of
from funcgrad.judge.rules import damaged_sides
from funcgrad.report.data import Cause, Report, Verdict


def reconsidered(report: Report, judgement: Judgement, names: tuple[str, str]) -> Report:
    """Lost precision in one route that no sum or underflow explains may be such a bug."""
    explained = any(cause.code in ("swamping", "underflow") for cause in report.causes)
    if (
        report.verdict is not Verdict.PRECISION_LOSS
        or explained
        or len(damaged_sides(judgement.evidence)) > 1
    ):
        return report
    a, b = (torch.cat(list(side.values())) for side in judgement.sketches)
    c = float(a @ b / (a @ a))
    # Rounding errors point anywhere. They do not line up with the gradient in many entries.
    if int(a.count_nonzero()) < 8 or not c or not (b - c * a).norm() < (b - a).norm() / 8:
        note = (
            "Code that branches on the dtype, a torch.compile fault or a stale autocast cache "
            "looks like this too, because the replay does not go through it."
        )
        return replace(report, notes=(*report.notes, note))
    message = f"the gradient of {names[1]} is {c:.4g} times that of {names[0]}, but not in float64."
    remedy = "Look for a branch on the dtype, such as a loss scale that is not undone."
    rows = {
        name: row if row.verdict.ok else replace(row, verdict=Verdict.MISMATCH)
        for name, row in report.parameters.items()
    }
    return replace(
        report,
        verdict=Verdict.MISMATCH,
        summary=summary_of(Verdict.MISMATCH, names, " in the working precision"),
        parameters=rows,
        causes=(Cause("scale", "every parameter", message, remedy),),
        rounding=None,
    )
