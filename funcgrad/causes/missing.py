"""A parameter gets a gradient on one route only."""

from __future__ import annotations

from funcgrad.causes.inquiry import Inquiry
from funcgrad.report.data import Cause
from funcgrad.report.tables import listing


def missing_gradient(inquiry: Inquiry) -> list[Cause]:
    causes = []
    for side in (1, 0):
        lost = [name for name in inquiry.open if not inquiry.grads[side][name].any()]
        if lost:
            names = inquiry.trial.names
            where, why, remedy = _cut(inquiry, side, set(lost))
            message = (
                f"{names[side]} gives no gradient to {listing(lost)}, and {names[1 - side]} does"
            )
            causes.append(
                Cause("missing_gradient", f"{listing(lost, 2)}{where}", f"{message}{why}.", remedy)
            )
            inquiry.names = [name for name in inquiry.names if name not in lost]
    return causes


def _cut(inquiry: Inquiry, side: int, lost: set[str]) -> tuple[str, str, str]:
    trace, other = inquiry.traces[side], inquiry.traces[1 - side].backward
    log, delivered = trace.backward, trace.delivered
    if not log.passes and not log.opaque:
        return "", ": it never calls backward", "Call backward() on the loss."
    if delivered is not None and all(delivered[name].any() for name in lost):
        where = f"; {log.edits[-1].line}" if log.edits else ""
        return (
            where,
            ": backward delivers one, but it is cleared or never stored",
            "Keep it in .grad.",
        )
    if lost <= log.reached:
        functions = [f for f in log.functions if f not in other.functions] or list(log.functions)
        if not functions:
            return "", ": the graph reaches them, with zeros", "Look for a factor of 0, or a hook."
        suspects = " or ".join(f"{f.__name__}.backward" for f in functions)
        why = f": the graph reaches them, but {suspects} returns None or zeros"
        return f"; {suspects}", why, "Return a gradient for every input that needs one."
    cuts = [c for key, c in log.cuts.items() if key not in other.cuts and c.upstream & lost]
    # A logged loss has every parameter behind it, and the true cut only those that are lost.
    cut = max(cuts, key=lambda c: len(c.upstream & lost) / len(c.upstream | lost), default=None)
    if cut is None or (cut.how in ("item", "float", "tolist") and cut.upstream - lost):
        return (
            "",
            ": they are not in its graph",
            "Use them in the loss, or freeze them in both routes.",
        )
    remedy = "Keep this step in the graph."
    if "gradients off" in cut.how:
        remedy = (
            "Take the step out of torch.no_grad(). If it is a reentrant checkpoint none of whose "
            "inputs requires grad, pass use_reentrant=False."
        )
    return f"; cut at {cut.line}", f": the graph is cut by {cut.how}", remedy
