"""A parameter gets a gradient on one route only."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from funcgrad.causes.remainder import Remainder
from funcgrad.report.tables import listing
from funcgrad.runs.finding import Finding


def missing_gradient(rest: Remainder) -> Remainder:
    for side in (1, 0):
        lost = [name for name in rest.open if not rest.grads[side][name].any()]
        if lost:
            place, claims, facts = _cut(rest, side, set(lost))
            where = "; ".join(filter(None, [listing(lost, 2), place]))
            facts = {**rest.roles(side), "names": lost, **facts}
            finding = Finding("missing_gradient", where, ("missing", *claims), facts)
            others = tuple(name for name in rest.names if name not in lost)
            rest = replace(rest, names=others).removed(finding)
    return rest


def _cut(rest: Remainder, side: int, lost: set[str]) -> tuple[str, list[str], dict[str, Any]]:
    trace, other = rest.traces[side], rest.traces[1 - side].backward
    log, delivered = trace.backward, trace.delivered
    if not log.passes:
        return "", [] if log.opaque else ["no backward"], {}
    if delivered is not None and all(delivered[name].any() for name in lost):
        return log.edits[-1].line if log.edits else "", ["not stored"], {}
    if lost <= log.reached:
        functions = [f for f in log.functions if f not in other.functions] or list(log.functions)
        if not functions:
            return "", ["zeros arrive"], {}
        suspects = " or ".join(f"{f.rpartition('.')[2]}.backward" for f in functions)
        return suspects, ["function gives none"], {"functions": suspects}
    cuts = [c for key, c in log.cuts.items() if key not in other.cuts and c.upstream & lost]
    # A logged loss has every parameter behind it, and the true cut only those that are lost.
    cut = max(cuts, key=lambda c: len(c.upstream & lost) / len(c.upstream | lost), default=None)
    if cut is None or (cut.how in ("item", "float", "tolist") and cut.upstream - lost):
        return "", ["not in graph"], {}
    claim = "cut without gradients" if "gradients off" in cut.how else "cut"
    return f"cut at {cut.line}", [claim], {"how": cut.how}
