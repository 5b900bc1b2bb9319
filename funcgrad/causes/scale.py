"""One gradient is a multiple of the other."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction

from funcgrad.causes.inquiry import Inquiry
from funcgrad.inputs.batch import count_samples
from funcgrad.report.data import Cause
from funcgrad.report.tables import listing


def _counts(inquiry: Inquiry) -> Iterator[tuple[float, str]]:
    """Numbers of the two routes that a loss is often divided by, or not."""
    for side in (1, 0):
        count = len(inquiry.traces[side].passes)
        yield (
            count,
            f"the {count} "
            f"{inquiry.trial.pieces or 'backward passes of ' + inquiry.trial.names[side]}",
        )
    with suppress(TypeError, ValueError):
        yield (size := count_samples(inquiry.trial.batch)), f"the batch size, {size}"
    for trace in inquiry.traces:
        sizes = trace.modules.group_sizes
        yield len(sizes), f"the {len(sizes)} forward passes"
        if len(set(sizes)) == 1:
            yield sizes[0], f"the micro-batch size, {sizes[0]}"
    for trace in inquiry.traces:
        for (what, line), values in trace.ops.counts.items():
            if "divisor" not in what:
                yield sum(values), f"the {sum(values):g} {what} at {line}"


def what_it_equals(inquiry: Inquiry, c: float) -> str:
    """`c` in terms of the routes' counts, or an empty string."""
    counts = [(count, what) for count, what in _counts(inquiry) if count > 1]
    close = max(1e-6, inquiry.tolerance)
    for count, what in counts:
        if math.isclose(c, count, rel_tol=close):
            return what
        if math.isclose(c * count, 1, rel_tol=close):
            return f"one over {what}"
    for count, what in counts[:1]:
        divisor = count / c
        if (
            round(divisor) % count
            and 1 < divisor <= 16 * count
            and math.isclose(divisor, round(divisor), rel_tol=close)
        ):
            return f"{what}, divided by {round(divisor)}"
    return ""


def scale_cause(inquiry: Inquiry, c: float, only: list[str] | None = None) -> Cause:
    """Route B's gradient is `c` times route A's."""
    a, b = inquiry.trial.names
    fraction = Fraction(c).limit_denominator(100)
    simple = fraction.denominator > 1 and math.isclose(fraction, c, rel_tol=1e-7)
    message = (
        f"the gradient of {b} is {c:.7g}{f' = {fraction}' if simple else ''} times that of {a}"
    )
    message += f", in {listing(only)}." if only else "."
    if equals := what_it_equals(inquiry, c):
        message += f" That equals {equals}."
    remedy = (
        f"Divide the loss of {b} by {c:.7g}. Look for a sum where a mean was meant, or a count "
        "that is applied twice, not at all, or is not the true one."
    )
    return Cause("scale", listing(only) if only else "every parameter", message, remedy)
