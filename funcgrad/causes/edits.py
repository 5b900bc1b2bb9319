"""`.grad` is not the sum of what backward delivered."""

from __future__ import annotations

from funcgrad.causes.backward_log import Sketches
from funcgrad.causes.inquiry import Inquiry
from funcgrad.causes.weighting import fit, weighting
from funcgrad.report.data import Cause
from funcgrad.report.tables import listing


def grad_edited(inquiry: Inquiry) -> list[Cause]:
    """Blames the edits whose removal closes the gap, or leaves one with an exact explanation."""
    unedited = {
        side: delivered
        for side, trace in enumerate(inquiry.traces)
        if (delivered := trace.delivered) is not None and inquiry.factors[side] != 1
    }
    options = [sides for sides in ([1], [0], [1, 0]) if all(side in unedited for side in sides)]
    without = {
        tuple(s): [unedited[i] if i in s else inquiry.grads[i] for i in (0, 1)] for s in options
    }
    for sides, (a, b) in without.items():
        if not inquiry.apart(a, b):
            return _blame(inquiry, sides, [a, b])
    # A plain rescaling is how many correct routes take a mean, so it is only blamed above.
    uneven = {s: pair for s, pair in without.items() if any(inquiry.factors[i] is None for i in s)}
    for sides, (a, b) in uneven.items():
        if inquiry.factor(a, b) is not None:
            # The factor that is left may be a mean that the route takes by another edit.
            lines = {e.line for side in sides for e in inquiry.traces[side].backward.edits}
            return _blame(inquiry, sides, [a, a if len(lines) > len(sides) else b])
    before = inquiry.gap(*inquiry.grads)
    for sides, (a, b) in reversed(uneven.items()):
        midway = any(_clips(inquiry, side, midway=True) for side in sides)
        if midway or inquiry.gap(a, b) < before / 2 or weighting(inquiry, [a, b]):
            return _blame(inquiry, sides, [a, b])
    if (1, 0) in without and _clips(inquiry, 0) and _clips(inquiry, 1):
        _remove(inquiry, (0, 1), without[1, 0])  # Both clip, which only blurs the real cause.
    return []


def _clips(inquiry: Inquiry, side: int, midway: bool = False) -> bool:
    log = inquiry.traces[side].backward
    return any(
        "clip" in e.function and (not midway or e.passes_before < len(log.passes))
        for e in log.edits
    )


def _remove(inquiry: Inquiry, sides: tuple[int, ...], grads: list[Sketches]) -> None:
    inquiry.grads = grads
    for side in sides:
        if (loss := inquiry.losses[side]) is not None:
            inquiry.losses[side] = loss / (inquiry.factors[side] or 1.0)
        inquiry.factors[side] = 1.0


def _blame(inquiry: Inquiry, sides: tuple[int, ...], grads: list[Sketches]) -> list[Cause]:
    # Where both routes edit, the one that does more than rescale is at fault.
    side = next((s for s in sides if inquiry.factors[s] is None), sides[0])
    cause = _describe(inquiry, side, closes=not inquiry.apart(*grads))
    _remove(inquiry, sides, grads)
    return [cause]


def _describe(inquiry: Inquiry, side: int, closes: bool) -> Cause:
    trace, name = inquiry.traces[side], inquiry.trial.names[side]
    edits, count = trace.backward.edits, len(trace.passes)
    assert trace.delivered is not None
    changed = inquiry.apart(trace.delivered, trace.final)
    weights = fit(inquiry, trace.passes, trace.final) if count > 1 else None
    whole = [round(w) for w in weights or [] if abs(w - round(w)) < 1e-4]
    counted = len(whole) == count
    edit = edits[-1] if edits else None
    if _clips(inquiry, side):
        edit = next(e for e in edits if "clip" in e.function)
        when = "between its backward passes" if _clips(inquiry, side, midway=True) else "at the end"
        what = f"clips .grad with {edit.function} {when}"
        remedy = "Clip once, after the last backward pass, and in the same way in both routes."
    elif counted and max(whole) > 1:
        what = (
            f"counts its {count} backward passes {listing(whole, 8)} times: .grad is not "
            "cleared between them"
        )
        remedy = "Clear .grad before each pass whose gradient is read, or use torch.autograd.grad."
    elif counted and 0 in whole:
        edit = next((e for e in edits if e.passes_before < count), edit)
        what = (
            f"keeps only {sum(whole)} of its {count} backward passes: .grad is cleared or "
            "overwritten"
        )
        remedy = "Clear .grad once, before the first pass, and add to it instead of assigning."
    else:
        factor = inquiry.factor(trace.delivered, trace.final, changed)
        how = "changes" if factor is None else f"multiplies by {factor:.7g}"
        what = f"{how} what backward delivered to {listing(changed)}"
        remedy = "Remove the edit, or make it in both routes."
    outcome = "Without that, the routes agree." if closes else "That is part of the gap."
    where = edit.line if edit else listing(changed)
    return Cause("grad_edited", where, f"{name} {what}. {outcome}", remedy)
