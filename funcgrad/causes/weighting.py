"""One route's gradient is another mix of the other's backward passes, or of its loss's terms."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import torch

from funcgrad.causes.backward_log import Pass, Sketches
from funcgrad.causes.inquiry import Inquiry, Trace, mix, observe, scaled
from funcgrad.report.data import Cause
from funcgrad.report.tables import listing

_SHOWN = 8


@dataclass(frozen=True)
class Reweighting:
    cause: Cause
    side: int
    grads: Sketches
    loss: float | None
    counted: bool = False
    """Whether the weights match a count of the route's, and are not merely fitted."""


def fit(inquiry: Inquiry, parts: Sequence[Pass], target: Sketches) -> list[float] | None:
    """The one set of weights with which `parts` add up to `target`, if there is one."""
    matrix = torch.stack([inquiry.vector(part.delivered, target) for part in parts], 1)
    live = matrix.any(0)
    # With nearly as many parts as entries, anything can be fitted.
    if not 0 < int(live.sum()) <= int(matrix.any(1).sum()) - 2:
        return None
    lengths = matrix[:, live].norm(dim=0)
    wanted = inquiry.vector(target, target)[:, None]
    solution = torch.linalg.lstsq(matrix[:, live] / lengths, wanted, rcond=1e-9, driver="gelsd")
    weights = torch.ones(len(parts), dtype=torch.float64, device="cpu")
    weights[live] = solution.solution[:, 0] / lengths
    if solution.rank < len(lengths) or inquiry.apart(mix(parts, weights.tolist()), target):
        return None
    return [0.0 if abs(w) < 1e-8 else w for w in weights.tolist()]


def _counts(trace: Trace, parts: int) -> Iterator[tuple[str, str, list[float]]]:
    """Counts that the route measured once for each part, and that are not all the same."""
    sizes: list[float] = list(trace.modules.group_sizes)
    for (what, line), values in {("samples", ""): sizes, **trace.ops.counts}.items():
        if len(values) == parts and len(set(values)) > 1:
            yield what, line, values


def _by_counts(
    inquiry: Inquiry, trace: Trace, parts: Sequence[Pass], target: Sketches, partly: bool
) -> tuple[list[float], str, str, str] | None:
    """Weights in proportion to a count. With `partly`, one parameter that fits is enough."""
    choices = [[name] for name in inquiry.open] if partly else [inquiry.names]
    for what, line, counts in _counts(trace, len(parts)):
        for inverse in (False, True) if all(counts) else (False,):
            shares = [1 / count for count in counts] if inverse else counts
            mixed = mix(parts, shares)
            factors = (inquiry.factor(mixed, target, names) for names in choices)
            # One entry fits any factor, so there only the two usual ones count as evidence.
            usual = (k / sum(shares) for k in (len(parts), 1) if sum(shares))
            exact = (c for c in usual if not inquiry.apart(scaled(mixed, c), target))
            c = next(filter(None, chain(factors, exact)), None)
            if c is None:
                continue
            held = f"hold {listing(counts, _SHOWN)} {what}"
            if inverse:
                return [c * s for s in shares], line, f"are weighted by size, and {held}", ""
            remedy = (
                f"Multiply each mean by its share of the {sum(counts):.7g} {what} of the whole "
                "batch. Or sum the terms without taking means, and divide once by "
                f"{sum(counts):.7g}."
            )
            return [c * s for s in shares], line, f"are weighted equally, but {held}", remedy
    return None


def _reweighting(
    inquiry: Inquiry, side: int, trace: Trace, parts: Sequence[Pass], target: Sketches, partly: bool
) -> Reweighting | None:
    factor = inquiry.factors[side] or 1.0
    parts = [Pass(p.line, scaled(p.delivered, factor), p.loss and p.loss * factor) for p in parts]
    found = _by_counts(inquiry, trace, parts, target, partly)
    weights = found[0] if found else None if partly else fit(inquiry, parts, target)
    if weights is None or max(weights) - min(weights) <= 1e-7 * max(map(abs, weights)):
        return None
    values = [w * p.loss for w, p in zip(weights, parts, strict=True) if p.loss is not None]
    loss, wanted = sum(values) if values else None, inquiry.losses[1 - side]
    # Gradients of single samples can be parallel under two different losses. The losses tell.
    if (
        not found
        and loss is not None
        and wanted is not None
        and abs(loss - wanted) > 1e-3 * max(map(abs, [*values, wanted]))
    ):
        return None
    names = inquiry.trial.names
    pieces = "terms" if parts[0].loss is None else inquiry.trial.pieces or "backward passes"
    _, line, how, remedy = found or (weights, "", "have the wrong weights", "")
    message = (
        f"the {len(parts)} {pieces} of {names[side]} {how}. Multiplied by "
        f"{listing(weights, _SHOWN)}, they give {'some of ' if partly else ''}the "
        f"gradient of {names[1 - side]}."
    )
    cause = Cause("weighting", line or parts[0].line, message, remedy or "Apply those weights.")
    return Reweighting(cause, side, mix(parts, weights), loss, found is not None)


def weighting(
    inquiry: Inquiry, grads: Sequence[Sketches], partly: bool = False
) -> Reweighting | None:
    for side in (1, 0):
        trace = inquiry.traces[side]
        passes = [p for p in trace.passes if p.arrived]
        if len(passes) > 1 and (
            found := _reweighting(inquiry, side, trace, passes, grads[1 - side], partly)
        ):
            return found
    return None


def term_weighting(inquiry: Inquiry) -> Reweighting | None:
    """The same for the terms of the losses. Terms of different kinds make it a `forward` cause."""
    for side in (1, 0):
        trace = observe(inquiry.trial, side, inquiry.dtype, by_term=True)
        terms, target = trace.backward.terms, inquiry.grads[1 - side]
        kinds = {
            where: Pass(where, mix(terms, [float(t.line == where) for t in terms]))
            for where in dict.fromkeys(term.line for term in terms)
        }
        weights = fit(inquiry, list(kinds.values()), target) if len(kinds) > 1 else None
        if weights is not None:
            weights = [w / (inquiry.factors[side] or 1.0) for w in weights]
            odd = {k: w for k, w in zip(kinds, weights, strict=True) if abs(w - 1) > 1e-7}
            if odd:
                return Reweighting(_term_cause(inquiry, side, odd), side, target, None)
        repeated = len(terms) > max(1, len(kinds), len(trace.passes))
        if repeated and (found := _reweighting(inquiry, side, trace, terms, target, partly=False)):
            return found
    return None


def _term_cause(inquiry: Inquiry, side: int, odd: dict[str, float]) -> Cause:
    names = inquiry.trial.names
    findings = [
        f"the term {where} "
        + (f"counts {1 / w:.7g} times as much as in" if w else "is missing from")
        + f" {names[1 - side]}"
        for where, w in odd.items()
    ]
    message = f"the total losses differ. In {names[side]}, {'; '.join(findings[:3])}."
    remedy = (
        "Give each term the same total weight in both routes, auxiliary losses and penalties too."
    )
    return Cause("forward", next(iter(odd)), message, remedy)
