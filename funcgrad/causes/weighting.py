"""One route's gradient is another mix of the other's backward passes, or of its loss's terms."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import torch

from funcgrad.causes.remainder import Remainder, scaled
from funcgrad.replay.observers.backward_log import Pass
from funcgrad.replay.observers.trace import Trace, mix
from funcgrad.runs.finding import Finding
from funcgrad.runs.measure import Sketches


def fit(rest: Remainder, parts: Sequence[Pass], target: Sketches) -> list[float] | None:
    """The one set of weights with which `parts` add up to `target`, if there is one."""
    matrix = torch.stack([rest.vector(part.delivered, target) for part in parts], 1)
    live = matrix.any(0)
    # With nearly as many parts as entries, anything can be fitted.
    if not 0 < int(live.sum()) <= int(matrix.any(1).sum()) - 2:
        return None
    lengths = matrix[:, live].norm(dim=0)
    wanted = rest.vector(target, target)[:, None]
    solution = torch.linalg.lstsq(matrix[:, live] / lengths, wanted, rcond=1e-9, driver="gelsd")
    weights = torch.ones(len(parts), dtype=torch.float64, device="cpu")
    weights[live] = solution.solution[:, 0] / lengths
    if solution.rank < len(lengths) or rest.apart(mix(parts, weights.tolist()), target):
        return None
    return [0.0 if abs(w) < 1e-8 else w for w in weights.tolist()]


def _counts(trace: Trace, parts: int) -> Iterator[tuple[str, str, list[float]]]:
    """Counts that the route measured once for each part, and that are not all the same."""
    sizes: list[float] = list(trace.modules.group_sizes)
    for (what, line), values in {("samples", ""): sizes, **trace.ops.counts}.items():
        if len(values) == parts and len(set(values)) > 1:
            yield what, line, values


def _by_counts(
    rest: Remainder, trace: Trace, parts: Sequence[Pass], target: Sketches, partly: bool
) -> tuple[list[float], str, dict[str, Any]] | None:
    """Weights in proportion to a count. With `partly`, one parameter that fits is enough."""
    choices = [[name] for name in rest.open] if partly else [list(rest.names)]
    for what, line, counts in _counts(trace, len(parts)):
        for inverse in (False, True) if all(counts) else (False,):
            shares = [1 / count for count in counts] if inverse else counts
            mixed = mix(parts, shares)
            factors = (rest.factor(mixed, target, names) for names in choices)
            # One entry fits any factor, so there only the two usual ones count as evidence.
            usual = (k / sum(shares) for k in (len(parts), 1) if sum(shares))
            exact = (c for c in usual if not rest.apart(scaled(mixed, c), target))
            c = next(filter(None, chain(factors, exact)), None)
            if c is not None:
                facts = {"what": what, "line": line, "counts": counts, "total": sum(counts)}
                claim = "weights by size" if inverse else "equal weights"
                return [c * share for share in shares], claim, facts
    return None


def _reweighted(
    rest: Remainder, side: int, trace: Trace, parts: Sequence[Pass], partly: bool = False
) -> Remainder:
    factor, target = rest.factors[side] or 1.0, rest.grads[1 - side]
    parts = [Pass(p.line, scaled(p.delivered, factor), p.loss and p.loss * factor) for p in parts]
    counted = _by_counts(rest, trace, parts, target, partly)
    weights, claim, facts = counted or (None, "wrong weights", {})
    if weights is None and not partly:
        weights = fit(rest, parts, target)
    if weights is None or max(weights) - min(weights) <= 1e-7 * max(map(abs, weights)):
        return rest
    values = [w * p.loss for w, p in zip(weights, parts, strict=True) if p.loss is not None]
    wanted = rest.losses[1 - side]
    # Gradients of single samples can be parallel under two different losses. The losses tell.
    if not counted and values and wanted is not None:
        scale = max(map(abs, [*values, wanted]))
        if abs(sum(values) - wanted) > 1e-3 * scale:
            return rest
    pieces = "terms" if parts[0].loss is None else rest.pair.pieces or "backward passes"
    facts |= {**rest.roles(side), "count": len(parts), "pieces": pieces, "weights": weights}
    claims = claim, "weights give some" if partly else "weights give"
    finding = Finding("weighting", facts.get("line") or parts[0].line, claims, facts)
    after = rest.with_side(side, grads=mix(parts, weights), losses=sum(values) if values else None)
    return after.removed(finding)


def weighting(rest: Remainder, partly: bool = False) -> Remainder:
    for side in (1, 0):
        passes = [p for p in rest.traces[side].passes if p.arrived]
        if len(passes) > 1:
            after = _reweighted(rest, side, rest.traces[side], passes, partly)
            if after is not rest:
                return after
    return rest


def partial_weighting(rest: Remainder) -> Remainder:
    return weighting(rest, partly=True)


def diluted(rest: Remainder) -> Remainder:
    """A micro-batch without targets only dilutes the others, which looks like a factor."""
    passes = [p for trace in rest.traces for p in trace.passes if p.arrived]
    idle = any(not any(g.any() for g in p.delivered.values()) for p in passes)
    return weighting(rest) if idle else rest


def term_weighting(rest: Remainder) -> Remainder:
    """The same for the terms of the losses. Terms of different kinds make it a `forward` cause."""
    for side in () if rest.losses_agree else (1, 0):
        trace = rest.rerun(side, observers=("terms",)).observed["terms"]
        terms = trace.backward.terms
        kinds = [
            Pass(where, mix(terms, [float(t.line == where) for t in terms]))
            for where in dict.fromkeys(term.line for term in terms)
        ]
        weights = fit(rest, kinds, rest.grads[1 - side]) if len(kinds) > 1 else None
        for kind, weight in zip(kinds, weights or (), strict=False):
            share = weight / (rest.factors[side] or 1.0)
            if abs(share - 1) > 1e-7:
                facts = {**rest.roles(side), "term": kind.line, "times": share and 1 / share}
                claim = "term weight" if share else "term missing"
                after = rest.with_side(side, grads=mix(kinds, weights or ()), losses=None)
                return after.removed(Finding("forward", kind.line, (claim,), facts))
        if len(terms) > max(1, len(kinds), len(trace.passes)):
            after = _reweighted(rest, side, trace, terms)
            if after is not rest:
                return after
    return rest
