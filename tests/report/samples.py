"""Reports that use every field."""

import math

from funcgrad.report.data import Cause, Drift, ParameterFigures, Report, SumFigures, Verdict

MARKUP, MATH = "<b>.weight", "$x_$.bias"

MISMATCH = Report(
    Verdict.MISMATCH,
    "route A and route B are different mathematics, in 1 of 2 gradients.",
    "both routes were run again entirely in float64.",
    {
        MATH: ParameterFigures(1.0, 1e-7, 1e-7, 0.0, 2e-7, 7.0, Verdict.ROUNDING),
        MARKUP: ParameterFigures(2.0, 1.0, 0.5, 0.5, 2e-7, 6.5, Verdict.MISMATCH),
    },
    (Cause("scale", MARKUP, "route B is 2 times <i>route A</i>.", "Divide by 2."),),
    ("Größe & <script>.",),
    gap=0.25,
    replay_gap=0.25,
    rounding=math.inf,
    sums={"naive": SumFigures(1e-7, 3e-8)},
    gap_from_adding=3e-8,
    gap_from_backward=9e-8,
    reduction="mean",
    engine="loop",
)
DRIFT = Drift((0.0, 1e-6, math.inf), (0.0, 1e-8, 2e-8), 1, ((0, Verdict.MISMATCH),))
