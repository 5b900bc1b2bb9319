"""One gradient is a multiple of the other."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction

from funcgrad.causes.remainder import Remainder, scaled
from funcgrad.report.tables import digits, listing
from funcgrad.runs.finding import Finding


def _counts(rest: Remainder) -> Iterator[tuple[float, str]]:
    """Numbers of the two routes that a loss is often divided by, or not."""
    pair = rest.pair
    for side in (1, 0):
        count = len(rest.traces[side].passes)
        yield count, f"the {count} {pair.pieces or 'backward passes of ' + pair.names[side]}"
    if pair.samples:
        yield pair.samples, f"the batch size, {pair.samples}"
    for trace in rest.traces:
        sizes = trace.modules.group_sizes
        yield len(sizes), f"the {len(sizes)} forward passes"
        if len(set(sizes)) == 1:
            yield sizes[0], f"the micro-batch size, {sizes[0]}"
    for trace in rest.traces:
        for (what, line), values in trace.ops.counts.items():
            if "divisor" not in what:
                yield sum(values), f"the {sum(values):g} {what} at {line}"


def what_it_equals(rest: Remainder, c: float) -> str:
    """`c` in terms of the routes' counts, or an empty string."""
    counts = [(count, what) for count, what in _counts(rest) if count > 1]
    close = max(1e-6, rest.tolerance)
    for count, what in counts:
        if math.isclose(c, count, rel_tol=close):
            return what
        if math.isclose(c * count, 1, rel_tol=close):
            return f"one over {what}"
    for count, what in counts[:1]:
        divisor = count / c
        whole = math.isclose(divisor, round(divisor), rel_tol=close)
        if whole and round(divisor) % count and 1 < divisor <= 16 * count:
            return f"{what}, divided by {round(divisor)}"
    return ""


def scale_finding(rest: Remainder, c: float, only: list[str] | None = None) -> Finding:
    """Route B's gradient is `c` times route A's, in all the parameters that are in question."""
    if only is None and len(rest.names) < len(rest.grads[0]):
        only = list(rest.names)
    part = replace(rest, names=tuple(only or rest.names))
    residual = part.gap(scaled(rest.grads[0], c), rest.grads[1])
    c = float(f"{c:.{max(2, round(digits(residual))) if residual < 0.1 else 7}g}")
    fraction = Fraction(c).limit_denominator(100)
    simple = (
        fraction.denominator > 1
        and fraction.numerator < 100
        and math.isclose(fraction, c, rel_tol=1e-7)
    )
    equals = what_it_equals(rest, c)
    # Files are called A and B, and are gradients themselves.
    facts = {
        k: f"the gradient of {name}" if name[1:] else name for k, name in rest.roles(1).items()
    }
    facts |= {"factor": c, "names": only, "equals": equals, "culprit": rest.pair.names[1]}
    facts["fraction"] = f", which is {fraction}" if simple else ""
    claims = ["factor", *["equals"][: len(equals)], *["only in"][: len(only or ())]]
    return Finding("scale", listing(only) if only else "every parameter", tuple(claims), facts)


def common_factor(rest: Remainder) -> Remainder:
    c = rest.factor(rest.grads[0], rest.grads[1])
    if c is None:
        return rest
    return rest.with_side(1, grads=scaled(rest.grads[1], 1 / c)).removed(scale_finding(rest, c))


def loss_factor(rest: Remainder) -> Remainder:
    """A factor in the loss that some parameters' gradients show exactly, while others have more."""
    a, b = rest.losses
    if not (a and b) or rest.losses_agree:
        return rest
    factor = (rest.factors[1] or 1.0) * a / b
    rescaled = rest.with_side(1, grads=scaled(rest.grads[1], a / b), losses=a, factors=factor)
    cured = [name for name in rest.open if name not in rescaled.open]
    return rescaled.removed(scale_finding(rest, b / a, cured)) if cured else rest


def local_factor(rest: Remainder) -> Remainder:
    c = rest.factor(rest.grads[0], rest.grads[1], rest.open)
    if c is None:
        return rest
    grads = rest.grads[1] | {name: rest.grads[1][name] / c for name in rest.open}
    return rest.with_side(1, grads=grads).removed(scale_finding(rest, c, rest.open))
