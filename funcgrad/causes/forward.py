"""The routes already differ in their forward passes."""

from __future__ import annotations

from funcgrad.causes.inquiry import Inquiry
from funcgrad.causes.module_log import moments_differ
from funcgrad.report.data import Cause


def first_difference(inquiry: Inquiry) -> str:
    """The first module whose output differs, or the code before it if its input does too."""
    a, b = (trace.modules.modules for trace in inquiry.traces)
    tolerance = inquiry.tolerance
    for label in a:
        if label in b and moments_differ(a[label].outputs, b[label].outputs, tolerance):
            earlier = moments_differ(a[label].inputs, b[label].inputs, tolerance)
            return f"the input of {label}" if earlier else label
    return ""


def forward_cause(inquiry: Inquiry) -> list[Cause]:
    where, agree = first_difference(inquiry), inquiry.losses_agree
    if agree or (agree is None and not where):
        return []
    a, b = inquiry.losses
    message = "the forward passes differ."
    if a is not None and b is not None:
        message = f"the total losses differ in float64: {a:.10g} against {b:.10g}."
    if where:
        message += f" The first difference is in {where}."
    elif inquiry.traces[0].modules.modules.keys() & inquiry.traces[1].modules.modules.keys():
        where = "the loss"
        message += " The modules that both routes call give the same outputs."
    for side in (1, 0):
        mine, theirs = (inquiry.traces[s].modules.modules for s in (side, 1 - side))
        if only := [label for label in mine if theirs and label not in theirs]:
            message += f" Only {inquiry.trial.names[side]} calls {only[0]}."
    remedy = "Compare the routes' code there: data, modes, constants, masks and reductions."
    return [Cause("forward", where or "the forward pass", message, remedy)]
