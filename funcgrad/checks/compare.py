"""Any two ways of computing a gradient."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from torch import nn

from funcgrad.causes.dtype_branch import reconsidered
from funcgrad.causes.explain import explain
from funcgrad.inputs.arguments import Names, Route, require_function, trainable
from funcgrad.inputs.batch import private_copy, require_samples
from funcgrad.judge.decide import judge
from funcgrad.judge.trial import Trial
from funcgrad.report.data import Report
from funcgrad.state.lazy import initialise_lazy


def compare(
    model: nn.Module, route_a: Route, route_b: Route, batch: Any, *, params: Names = None
) -> Report:
    """Judge whether two routes give the same gradient, and if not, why.

    A route is a function `(model, batch)` that leaves gradients in `.grad`. Both start from the
    same weights, buffers and random state, with no gradients, and work on copies. A check that
    passes runs each route twice, once in float64; a failed one runs them more often to find causes.

    >>> import torch
    >>> def whole(model, x):
    ...     model(x).mean().backward()
    >>> def halves(model, x):
    ...     for half in x.chunk(2):
    ...         model(half).mean().backward()
    >>> report = compare(nn.Linear(3, 1), whole, halves, torch.rand(8, 3))
    >>> print(report.verdict, report.causes[0].code)
    mismatch scale
    """
    require_function("route_a", route_a)
    require_function("route_b", route_b)
    return examine(new_trial(model, (route_a, route_b), batch, params))


def new_trial(
    model: nn.Module,
    routes: tuple[Route, Route],
    batch: Any,
    params: Names,
    names: tuple[str, str] = ("route A", "route B"),
    pieces: str = "",
) -> Trial:
    require_samples(batch)
    initialise_lazy(model, lambda: routes[0](model, private_copy(batch)))
    return Trial(model, trainable(model, params), routes, batch, names, pieces)


def examine(trial: Trial, observable: Trial | None = None) -> Report:
    """The verdict and its causes. `observable` is the same mathematics as plain backward calls."""
    judgement = judge(trial)
    if judgement.report.ok:
        return judgement.report
    report = replace(judgement.report, causes=explain(observable or trial, judgement))
    return reconsidered(report, judgement, trial.names)
