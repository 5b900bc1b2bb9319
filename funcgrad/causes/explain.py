"""Asks the causes in turn. Each one found is taken out, so that it cannot hide the next."""

from __future__ import annotations

import logging
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from funcgrad.causes.backward import located_backward, proven_backward
from funcgrad.causes.conditioning import ill_conditioned
from funcgrad.causes.coupling import curved_mean, sample_coupling
from funcgrad.causes.edits import grad_edited
from funcgrad.causes.forward import first_difference, forward_cause
from funcgrad.causes.inquiry import Inquiry, scaled
from funcgrad.causes.missing import missing_gradient
from funcgrad.causes.nonfinite import nonfinite_op
from funcgrad.causes.precision import swamping, underflow
from funcgrad.causes.randomness import randomness
from funcgrad.causes.scale import scale_cause, what_it_equals
from funcgrad.causes.weighting import Reweighting, term_weighting, weighting
from funcgrad.judge import rules
from funcgrad.judge.decide import Judgement
from funcgrad.judge.evidence import Evidence
from funcgrad.judge.measure import combined, ratio
from funcgrad.judge.trial import SIDES, Trial
from funcgrad.report.data import Cause, Verdict
from funcgrad.state.preserve import eager

_log = logging.getLogger("funcgrad")


@contextmanager
def _optional() -> Iterator[None]:
    """User code may not survive an intervention. That costs a cause, and never the verdict."""
    try:
        yield
    except Exception:
        _log.debug("An experiment for a cause failed.", exc_info=True)


def explain(trial: Trial, judgement: Judgement) -> tuple[Cause, ...]:
    """The causes of a failed verdict, most likely first."""
    causes: list[Cause] = []
    evidence, verdict = judgement.evidence, judgement.report.verdict
    # The routes' warnings were shown on their first run, and the rest are due to the experiments.
    with _optional(), eager(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if verdict is Verdict.MISMATCH:
            _mismatch(Inquiry(trial, evidence), causes)
        elif verdict is Verdict.PRECISION_LOSS:
            _precision_loss(trial, evidence, judgement, causes)
        elif verdict is Verdict.NONFINITE:
            for side in SIDES:
                if not all(math.isfinite(f.norms[side]) for f in evidence.figures.values()):
                    causes += nonfinite_op(trial, side)
    return tuple({(cause.code, cause.where): cause for cause in causes}.values())


def _mismatch(inquiry: Inquiry, causes: list[Cause]) -> None:
    if not inquiry.open:
        return
    with _optional():
        found, inquiry = randomness(inquiry)
        causes += found
    first = len(causes)
    causes += missing_gradient(inquiry)
    if _linear(inquiry, causes) or _terms(inquiry, causes):
        return
    with _optional():
        found, uncoupled = sample_coupling(inquiry)
        causes[first:first] = found  # Samples that are alone may leave a weight without a gradient.
        if found:
            if uncoupled is not None:
                _mismatch(uncoupled, causes)
            return
    found, repaired = proven_backward(inquiry)
    causes += found
    if found and (_linear(inquiry := repaired, causes) or _terms(inquiry, causes)):
        return
    if not _apply(inquiry, weighting(inquiry, inquiry.grads, partly=True), causes):
        _scale_of_the_loss(inquiry, causes)
    _locate(inquiry, causes)


def _linear(inquiry: Inquiry, causes: list[Cause]) -> bool:
    """Edits, a factor, or other weights. Returns whether the gap is now explained."""
    if not inquiry.open:
        return True
    c = inquiry.factor(inquiry.grads[0], inquiry.grads[1])
    edits = grad_edited(inquiry)
    if edits and c is not None and not inquiry.open:
        # Dividing `.grad` by the wrong count is a matter of scale. Clipping it is not.
        both = [*edits, scale_cause(inquiry, c)]
        causes += both[::-1] if what_it_equals(inquiry, c) else both
        return True
    causes += edits
    if not inquiry.open:
        return True
    if (c := inquiry.factor(inquiry.grads[0], inquiry.grads[1])) is not None:
        passes = [p for trace in inquiry.traces for p in trace.passes if p.arrived]
        idle = any(not any(g.any() for g in p.delivered.values()) for p in passes)
        if idle and _apply(inquiry, weighting(inquiry, inquiry.grads), causes):
            return True  # A micro-batch without targets only dilutes the others.
        scale = scale_cause(inquiry, c)
        causes += [*(proven_backward(inquiry)[0] if inquiry.losses_agree else []), scale]
        return True
    return _apply(inquiry, weighting(inquiry, inquiry.grads), causes)


def _terms(inquiry: Inquiry, causes: list[Cause]) -> bool:
    with _optional():
        return not inquiry.losses_agree and _apply(inquiry, term_weighting(inquiry), causes)
    return False


def _apply(inquiry: Inquiry, found: Reweighting | None, causes: list[Cause]) -> bool:
    if found is None:
        return False
    deeper = []
    if found.cause.code == "weighting" and not found.counted:
        with _optional():
            deeper = curved_mean(inquiry)
    causes += deeper or [found.cause]
    inquiry.grads[found.side], inquiry.losses[found.side] = found.grads, found.loss
    return True


def _scale_of_the_loss(inquiry: Inquiry, causes: list[Cause]) -> None:
    """A factor in the loss that some parameters' gradients show exactly, while others have more."""
    a, b = inquiry.losses
    if a and b and not inquiry.losses_agree:
        rescaled = scaled(inquiry.grads[1], a / b)
        if set(inquiry.open) - set(inquiry.apart(inquiry.grads[0], rescaled)):
            causes.append(scale_cause(inquiry, b / a))
            inquiry.grads[1], inquiry.losses[1] = rescaled, a
            inquiry.factors[1] = (inquiry.factors[1] or 1.0) * a / b


def _locate(inquiry: Inquiry, causes: list[Cause]) -> None:
    if not inquiry.open:
        return
    found = forward_cause(inquiry)
    if not found and inquiry.losses_agree and not first_difference(inquiry):
        found = located_backward(inquiry)
    causes += found
    if not inquiry.losses_agree and found:
        return
    if (c := inquiry.factor(inquiry.grads[0], inquiry.grads[1], inquiry.open)) is not None:
        causes.append(scale_cause(inquiry, c, inquiry.open))


def _precision_loss(
    trial: Trial, evidence: Evidence, judgement: Judgement, causes: list[Cause]
) -> None:
    sides = rules.damaged_sides(evidence)
    rows = judgement.report.parameters
    names = [name for name, row in rows.items() if not row.verdict.ok] or list(rows)
    figures = {name: evidence.figures[name] for name in names}
    errors = [
        ratio(
            combined(f.errors[s] for f in figures.values()),
            combined(f.replay_norms[s] for f in figures.values()),
        )
        for s in SIDES
    ]
    for side in reversed(sides):
        with _optional():
            causes += swamping(trial, side, {name: f.errors[side] for name, f in figures.items()})
        if not causes:
            causes += underflow(trial, side, errors[side], None if len(sides) == 2 else 1 - side)
    if not causes:
        both = min(errors) > max(errors) / 8
        blamed = list(SIDES) if both else sides
        causes += ill_conditioned(trial, blamed, max(errors), evidence.units[blamed[-1]])
