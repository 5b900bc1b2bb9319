"""Names the op that made a NaN or an infinity in a gradient."""

from __future__ import annotations

from funcgrad.runs.finding import Finding
from funcgrad.runs.request import Request
from funcgrad.runs.run import Pair


def nonfinite_op(pair: Pair, side: int) -> list[Finding]:
    for origin in pair.run(side, Request(observers=("nonfinite",))).observed["nonfinite"]:
        facts = {"route": pair.names[side], "place": origin.given, **vars(origin)}
        if origin.given:
            return [Finding("nonfinite_op", origin.given, ("given nonfinite",), facts)]
        if origin.infinity and origin.nan:
            where = origin.nan if origin.deliberate else origin.infinity
            return [Finding("nonfinite_op", where, ("infinity", "then nan"), facts)]
        if origin.infinity or origin.nan:
            claim = "nan" if origin.nan else "infinity"
            return [Finding("nonfinite_op", origin.nan or origin.infinity, (claim,), facts)]
    return []
