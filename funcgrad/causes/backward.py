"""The forward passes agree, and the backward passes do not."""

from __future__ import annotations

from contextlib import suppress

from funcgrad.causes.forward import first_difference
from funcgrad.causes.remainder import Remainder
from funcgrad.causes.weighting import weighting
from funcgrad.report.tables import listing
from funcgrad.runs.finding import Finding
from funcgrad.runs.request import Intervention
from funcgrad.runs.run import Unavailable

_MAX_SUSPECTS = 8


def _own_functions(rest: Remainder) -> dict[str, str]:
    """PyTorch's own Functions, such as checkpoints, have no forward that autograd could follow."""
    functions = rest.traces[0].backward.functions | rest.traces[1].backward.functions
    return {name: place for name, place in functions.items() if not name.startswith("torch.")}


def _helps(before: Remainder, after: Remainder) -> bool:
    """Whether the gap shrinks or gets an exact explanation: two bugs may partly cancel."""
    a, b = after.grads
    return (
        after.gap(a, b) < before.gap(*before.finals)
        or after.factor(a, b) is not None
        or weighting(after) is not after
    )


def wrong_derivatives(rest: Remainder) -> Remainder:
    """A Function whose replacement by autograd closes the gap, or helps to."""
    for function, place in list(_own_functions(rest).items())[:_MAX_SUSPECTS]:
        repair = Intervention("by_autograd", (function,))
        if repair in rest.pair.interventions:
            continue
        with suppress(Unavailable):  # Its forward is no PyTorch code.
            repaired = rest.under(repair)
            moved = sum(bool(apart) for apart in map(rest.apart, rest.finals, repaired.finals))
            # A Function that both routes use, and that is no derivative in either, is meant so.
            if not repaired.open or (moved == 1 and _helps(rest, repaired)):
                name = function.rpartition(".")[2]
                claims = "wrong derivative", repaired.outcome
                where = f"{name}.backward, from {place}"
                return repaired.removed(Finding("backward", where, claims, {"function": name}))
    return rest


def detached(rest: Remainder) -> Remainder:
    for side in (1, 0):
        cuts, others = (rest.traces[s].backward.cuts for s in (side, 1 - side))
        lines = [c.line for key, c in cuts.items() if c.how == "detach" and key not in others]
        for line in lines[:_MAX_SUSPECTS]:
            with suppress(Unavailable):
                run = rest.rerun(side, Intervention("reattached", (line,)))
                repaired = rest.with_side(side, grads=run.sketches)
                if not repaired.open:
                    claims = "detaches", "closed"
                    where = f"detach at {line}"
                    return repaired.removed(Finding("backward", where, claims, rest.roles(side)))
    return rest


def located_backward(rest: Remainder) -> Remainder:
    """Where the gradients part, going from the loss towards the input."""
    if not rest.losses_agree or first_difference(rest):
        return rest
    a, b = (trace.modules.returned for trace in rest.traces)
    scales = [factor or 1.0 for factor in rest.factors]
    place, agreed = "", "the loss"
    for label in reversed([label for label in a if label in b]):
        x, y = a[label].gradient * scales[0], b[label].gradient * scales[1]
        if not (x[2] and y[2]):
            continue
        if (x - y)[:2].abs().max() > rest.tolerance * max(abs(x[2]), abs(y[2])):
            place = f"between the output of {label} and {agreed}"
            break
        agreed = f"the output of {label}"
    suspects = ", ".join(f"{f.rpartition('.')[2]}.backward" for f in list(_own_functions(rest))[:3])
    claims = ["gradients part" if place else "gradients differ", *["functions"][: len(suspects)]]
    where = "; ".join(filter(None, [place or listing(rest.open), suspects]))
    facts = {"place": place, "names": rest.open, "functions": suspects}
    return rest.located(Finding("backward", where, tuple(claims), facts))
