"""The routes already differ in their forward passes."""

from __future__ import annotations

from funcgrad.causes.remainder import Remainder
from funcgrad.replay.observers.module_log import moments_differ
from funcgrad.runs.finding import Finding


def first_difference(rest: Remainder) -> str:
    """The first module whose output differs, or the code before it if its input does too."""
    a, b = (trace.modules.returned for trace in rest.traces)
    for label in a:
        if label in b and moments_differ(a[label].outputs, b[label].outputs, rest.tolerance):
            earlier = moments_differ(a[label].inputs, b[label].inputs, rest.tolerance)
            return f"the input of {label}" if earlier else label
    return ""


def located_forward(rest: Remainder) -> Remainder:
    where, agree = first_difference(rest), rest.losses_agree
    if agree or (agree is None and not where):
        return rest
    claims = ["forward differs" if agree is None else "losses differ"]
    facts = {"a": rest.losses[0], "b": rest.losses[1], "place": where}
    modules = [trace.modules.returned for trace in rest.traces]
    if where:
        claims.append("first difference")
    elif modules[0].keys() & modules[1].keys():
        where = "the loss"
        claims.append("same outputs")
    for side in (1, 0):
        only = [label for label in modules[side] if label not in modules[1 - side]]
        if only and modules[1 - side]:
            claims.append("extra module")
            facts |= {**rest.roles(side), "module": only[0]}
            break
    finding = Finding("forward", where or "the forward pass", tuple(claims), facts)
    return rest.located(finding).given_up()
