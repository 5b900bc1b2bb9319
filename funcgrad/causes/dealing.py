"""Causes where both sides may be wrong alike, as when one script's samples are dealt twice.

Neither gradient is then a mix of the other's parts. They agree once both are put right.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from funcgrad.causes.forward import first_difference
from funcgrad.causes.remainder import Remainder, scaled
from funcgrad.causes.weighting import fit
from funcgrad.replay.observers.backward_log import Pass
from funcgrad.replay.observers.trace import Trace, mix
from funcgrad.runs.finding import Finding
from funcgrad.runs.measure import Sketches
from funcgrad.runs.run import SIDES

Count = tuple[str, str]
"""What was counted, and at which line."""


def _counts(trace: Trace) -> dict[Count, list[float]]:
    return {**trace.ops.counts, ("samples", ""): list(trace.modules.group_sizes)}


def _shares(trace: Trace, count: Count) -> list[float]:
    """For each backward pass, the weight that its count asks for. They average 1."""
    values, passes = _counts(trace).get(count, []), len(trace.passes)
    if len(values) != passes or not sum(values):
        return [1.0] * passes
    return [value * passes / sum(values) for value in values]


def _uneven(rest: Remainder) -> Iterator[tuple[Count, dict[str, Any]]]:
    for trace in rest.traces if rest.pair.dealt else reversed(rest.traces):
        for (what, line), values in _counts(trace).items():
            if len(values) == len(trace.passes) and len(set(values)) > 1:
                pieces = rest.pair.pieces or "backward passes"
                facts = {"what": what, "counts": values, "total": sum(values), "pieces": pieces}
                yield (what, line), {**facts, "count": len(values), "line": trace.passes[0].line}


def uneven_means(rest: Remainder) -> Remainder:
    """Each backward pass takes a mean over its own count, in the whole loss or in one term."""
    for count, facts in _uneven(rest):
        where = count[1] or facts["line"]
        shares = [_shares(trace, count) for trace in rest.traces]
        if any(trace.delivered is None for trace in rest.traces):
            if _closes_the_loss(rest, shares):  # Sharding hides each pass's gradient.
                claims = "uneven means", "counts close the loss"
                return rest.located(Finding("weighting", where, claims, facts)).given_up()
            continue
        for term in ("", *dict.fromkeys(t.line for t in rest.traces[1].backward.terms)):
            after = rest
            for side in SIDES:
                after = after.with_side(side, grads=_reweighted(rest, side, term, shares[side]))
            if not after.open:
                said = ("uneven means", *["mean term"] * bool(term), "counts close it")
                return after.removed(Finding("weighting", where, said, {**facts, "term": term}))
    return rest


def _reweighted(rest: Remainder, side: int, term: str, shares: Sequence[float]) -> Sketches:
    trace = rest.traces[side]
    parts = [t for t in trace.backward.terms if t.line == term] if term else trace.passes
    if len(parts) != len(shares):
        parts, shares = [], []
    extra = [share - 1 for share in shares]
    total = mix([*trace.passes, *parts], [*[1.0] * len(trace.passes), *extra])
    # What one script does to .grad afterwards, such as clipping, follows from the gradient.
    return total if rest.pair.dealt else scaled(total, rest.factors[side] or 1.0)


def _losses(rest: Remainder, shares: Sequence[Sequence[float]] | None = None) -> list[float]:
    totals = []
    for side, trace in enumerate(rest.traces):
        weights = shares[side] if shares else [1.0] * len(trace.passes)
        values = [math.nan if p.loss is None else p.loss for p in trace.passes]
        totals.append(math.fsum(w * value for w, value in zip(weights, values, strict=True)))
    return totals


def _are_equal(losses: Sequence[float], tolerance: float) -> bool:
    return math.isclose(losses[0], losses[1], rel_tol=tolerance)


def _closes_the_loss(rest: Remainder, shares: Sequence[Sequence[float]]) -> bool:
    differ = not _are_equal(_losses(rest), 100 * rest.tolerance)
    return differ and _are_equal(_losses(rest, shares), rest.tolerance)


def uneven_weights(rest: Remainder) -> Remainder:
    """The same, with weights that match no count."""
    a, b = ([p for p in trace.passes if p.arrived] for trace in rest.traces)
    if min(len(a), len(b)) < 2:
        return rest
    opposed = [Pass(p.line, scaled(p.delivered, -1.0)) for p in a[1:]]
    weights = fit(rest, [*b, *opposed], a[0].delivered)
    if weights is None or min(weights) <= 0 or math.isclose(min(weights), max(weights)):
        return rest
    own = [1.0, *weights[len(b) :]]
    after = rest.with_side(0, grads=mix(a, own)).with_side(1, grads=mix(b, weights[: len(b)]))
    facts = {"count": len(a), "pieces": rest.pair.pieces, "weights": own}
    if _follow_the_losses([*own, *weights[: len(b)]], [p.loss for p in (*a, *b)]):
        return after.removed(Finding("sample_coupling", a[0].line, ("curved each",), facts))
    return after.removed(Finding("weighting", a[0].line, ("uneven weights",), facts))


def _follow_the_losses(weights: Sequence[float], losses: Sequence[float | None]) -> bool:
    """Whether each weight is a power or an exponential of its loss, as under a root or a log."""
    values = [loss for loss in losses if loss]
    if len(values) < len(losses) or len(set(values)) < 3:
        return False
    logs = [math.log(weight) for weight in weights]
    scales = values, [math.log(abs(value)) for value in values]
    return any(abs(statistics.correlation(x, logs)) > 1 - 1e-9 for x in scales)


def regrouped(rest: Remainder) -> Remainder:
    """The same samples give another loss in other company."""
    where = first_difference(rest)
    claims = ["depends on its batch"]
    shapes = [sorted(s for m in t.modules.called.values() for s in m.shapes) for t in rest.traces]
    groups = [trace.modules.group_sizes for trace in rest.traces]
    if "BatchNorm" in where and "the input of" not in where:
        if not rest.pair.dealt and groups[0] == groups[1]:
            return rest
        claims.append("batch statistics")
    elif not rest.pair.dealt or _are_equal(_losses(rest), rest.tolerance):
        return rest
    elif shapes[0] != shapes[1]:  # Sums over padded activations cannot be compared.
        where = "the model or its loss"
        claims.append("other padding")
    where = where.replace("the input of", "the code just before") or "the loss"
    finding = Finding("sample_coupling", where, tuple(claims), {"place": where})
    return rest.located(finding).given_up()
