"""`.grad` is not the sum of what backward delivered."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from funcgrad.causes.remainder import Remainder
from funcgrad.causes.scale import scale_finding, what_it_equals
from funcgrad.causes.weighting import fit, weighting
from funcgrad.report.tables import listing
from funcgrad.runs.finding import Finding


def grad_edited(rest: Remainder) -> Remainder:
    """Blames the edits whose removal closes the gap, or leaves one with an exact explanation."""
    edited = [s for s in (1, 0) if rest.traces[s].delivered is not None and rest.factors[s] != 1]
    options = [sides for sides in ((1,), (0,), (1, 0)) if set(sides) <= set(edited)]
    without = {sides: _unedited(rest, sides) for sides in options}
    for sides, after in without.items():
        if not after.open:
            return _blame(rest, sides, after)
    # A plain rescaling is how many correct routes take a mean, so it is only blamed above.
    uneven = {s: after for s, after in without.items() if any(rest.factors[i] is None for i in s)}
    for sides, after in uneven.items():
        if after.factor(after.grads[0], after.grads[1]) is not None:
            # The factor that is left may be a mean that the route takes by another edit.
            lines = {e.line for side in sides for e in rest.traces[side].backward.edits}
            if len(lines) > len(sides):
                after = after.with_side(1, grads=after.grads[0])
            return _blame(rest, sides, after)
    before = rest.gap(*rest.grads)
    for sides, after in reversed(uneven.items()):
        midway = any(_clips(rest, side, midway=True) for side in sides)
        if midway or after.gap(*after.grads) < before / 2 or weighting(after) is not after:
            return _blame(rest, sides, after)
    if (1, 0) in without and _clips(rest, 0) and _clips(rest, 1):
        return without[1, 0]  # Both clip, which only blurs the real cause.
    return rest


def _clips(rest: Remainder, side: int, midway: bool = False) -> bool:
    log = rest.traces[side].backward
    return any(
        "clip" in e.function and (not midway or e.passes_before < len(log.passes))
        for e in log.edits
    )


def _unedited(rest: Remainder, sides: Sequence[int]) -> Remainder:
    for side in sides:
        loss = rest.losses[side]
        loss = loss and loss / (rest.factors[side] or 1.0)
        rest = rest.with_side(side, grads=rest.traces[side].delivered, losses=loss, factors=1.0)
    return rest


def _blame(rest: Remainder, sides: Sequence[int], after: Remainder) -> Remainder:
    # Where both routes edit, the one that does more than rescale is at fault.
    side = next((s for s in sides if rest.factors[s] is None), sides[0])
    finding = _describe(rest, side)
    findings = [replace(finding, claims=(*finding.claims, after.outcome))]
    c = rest.factor(rest.grads[0], rest.grads[1])
    if c is not None and not after.open:
        # Dividing `.grad` by the wrong count is a matter of scale. Clipping it is not.
        findings.insert(0 if what_it_equals(rest, c) else 1, scale_finding(rest, c))
    return after.removed(*findings)


def _describe(rest: Remainder, side: int) -> Finding:
    trace, final = rest.traces[side], rest.finals[side]
    edits, count = trace.backward.edits, len(trace.passes)
    assert trace.delivered is not None
    changed = rest.apart(trace.delivered, final)
    weights = fit(rest, trace.passes, final) if count > 1 else None
    whole = [round(w) for w in weights or [] if abs(w - round(w)) < 1e-4]
    facts = {**rest.roles(side), "count": count, "times": whole, "kept": sum(whole)}
    edit = edits[-1] if edits else None
    if _clips(rest, side):
        edit = next(e for e in edits if "clip" in e.function)
        claim = "clips midway" if _clips(rest, side, midway=True) else "clips"
        facts["function"] = edit.function
    elif len(whole) == count and max(whole) > 1:
        claim = "not cleared"
    elif len(whole) == count and 0 in whole:
        claim, edit = "cleared", next((e for e in edits if e.passes_before < count), edit)
    else:
        facts |= {"factor": rest.factor(trace.delivered, final, changed), "names": changed}
        claim = "edits" if facts["factor"] is None else "rescales"
    return Finding("grad_edited", edit.line if edit else listing(changed), (claim,), facts)
