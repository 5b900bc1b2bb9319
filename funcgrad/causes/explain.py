"""Asks the causes in turn. Each one found is taken out, so that it cannot hide the next."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from funcgrad.causes.backward import detached, located_backward, wrong_derivatives
from funcgrad.causes.compiled import compiled
from funcgrad.causes.coupling import curved_mean, sample_coupling
from funcgrad.causes.dealing import regrouped, uneven_means, uneven_weights
from funcgrad.causes.edits import grad_edited
from funcgrad.causes.forward import located_forward
from funcgrad.causes.missing import missing_gradient
from funcgrad.causes.nonfinite import nonfinite_op
from funcgrad.causes.precision import ill_conditioned, swamping, underflow
from funcgrad.causes.randomness import python_randomness, randomness
from funcgrad.causes.remainder import Remainder, Search
from funcgrad.causes.scale import common_factor, local_factor, loss_factor
from funcgrad.causes.weighting import diluted, partial_weighting, term_weighting, weighting
from funcgrad.judge.hearing import Judgement
from funcgrad.report.fields import Verdict
from funcgrad.runs.finding import Finding
from funcgrad.runs.run import SIDES

_log = logging.getLogger("funcgrad")
_LINEAR = (grad_edited, diluted, common_factor, weighting, term_weighting, uneven_means)
_DEALT = (grad_edited, uneven_means, uneven_weights, regrouped, located_backward)
_SEARCHES: tuple[Search, ...] = (
    randomness,
    python_randomness,
    missing_gradient,
    *_LINEAR,
    sample_coupling,
    wrong_derivatives,
    detached,
    partial_weighting,
    loss_factor,
    regrouped,
    located_forward,
    located_backward,
    local_factor,
)


@contextmanager
def _optional() -> Iterator[None]:
    """User code may not survive an intervention. That costs a cause, and never the verdict."""
    try:
        yield
    except Exception:
        _log.debug("An experiment for a cause failed.", exc_info=True)


def explain(judgement: Judgement) -> list[Finding]:
    """The causes of a failed verdict, most likely first."""
    verdict = judgement.ruling.verdict
    findings: list[Finding] = []
    with _optional():
        findings, judgement = compiled(judgement)
    if findings and verdict is not Verdict.MISMATCH:
        return findings
    with _optional():
        if verdict is Verdict.MISMATCH and judgement.ruling.reason != "fault":
            findings += _mismatch(Remainder.of(judgement)).findings
        elif verdict is Verdict.PRECISION_LOSS:
            for search in (swamping, underflow, ill_conditioned):
                with _optional():
                    findings = findings or search(judgement)
        elif verdict is Verdict.NONFINITE:
            figures = judgement.evidence.figures.values()
            for side in SIDES:
                if not all(math.isfinite(f.norms[side]) for f in figures):
                    findings += nonfinite_op(judgement.pair, side)
    return list({(finding.code, finding.where): finding for finding in findings}.values())


def _mismatch(rest: Remainder) -> Remainder:
    for search in _DEALT if rest.pair.dealt else _SEARCHES:
        if not rest.open:
            break
        before = rest
        with _optional():
            rest = search(rest)
        if (
            search is weighting
            and rest is not before
            and "wrong weights" in rest.findings[-1].claims
        ):
            with _optional():  # Weights that were only fitted may stand for something deeper.
                rest = replace(rest, findings=(curved_mean(before) or rest).findings)
        if rest.pair is not before.pair and rest.open:  # The routes have changed: ask all again.
            return _mismatch(rest)
    return rest
