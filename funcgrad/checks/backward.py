"""Is a hand-written backward pass the derivative of its forward pass?"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from funcgrad.causes.nonfinite import nonfinite_op
from funcgrad.checks.compare import examine
from funcgrad.checks.differences import Differences
from funcgrad.checks.function_call import Function, Inputs, Scenario, outputs_of, scenarios
from funcgrad.checks.overwrites import overwrites
from funcgrad.inputs.arguments import require_function, trainable
from funcgrad.inputs.batch import tensors_in
from funcgrad.judge.decide import judge
from funcgrad.judge.reporting import summary_of
from funcgrad.judge.trial import Trial
from funcgrad.pytorch.source import describe_error
from funcgrad.report.data import Cause, Report, Verdict
from funcgrad.report.tables import listing


def check_backward(
    fn: Function, inputs: Sequence[Any], *, reference: Function | None = None
) -> Report:
    """Judge the gradients of `fn(*inputs)`, for every input that requires grad and every output.

    They are compared with those of `reference(*inputs)`, or else with float64 finite differences
    in four directions an input. The output gradients tried are non-uniform, shared with another
    branch, non-contiguous and broadcast. Writes to inputs, saved tensors or output gradients fail
    the check. `fn` may also be an `autograd.Function` or a module.

    >>> class Square(torch.autograd.Function):
    ...     @staticmethod
    ...     def forward(ctx, x):
    ...         ctx.save_for_backward(x)
    ...         return x * x
    ...     @staticmethod
    ...     def backward(ctx, grad):
    ...         return 2.001 * grad * ctx.saved_tensors[0]
    >>> print(check_backward(Square.apply, (torch.randn(5, requires_grad=True),)).verdict)
    mismatch
    """
    fn, reference = (
        _callable("fn", fn),
        reference if reference is None else _callable("reference", reference),
    )
    inputs = (inputs,) if isinstance(inputs, Tensor) else inputs
    if not isinstance(inputs, (tuple, list)):
        raise TypeError(f"inputs is a {type(inputs).__name__}. Pass the tuple of fn's arguments.")
    if not any(t.requires_grad for t in tensors_in(inputs)):
        raise ValueError("inputs holds no tensor that requires grad. Call requires_grad_() on one.")
    with torch.inference_mode(False):
        model = Inputs(inputs)
    if isinstance(fn, nn.Module) and reference is None:
        model.add_module("fn", fn)
    names = ("finite differences" if reference is None else "the reference", "the backward pass")
    plain = Scenario("").route(fn)
    trial = Trial(model, trainable(model), (plain, Scenario("").route(reference or fn)), (), names)
    outputs = _checked_outputs(trial, model, fn, reference)
    with trial.sandbox():
        faults = overwrites(fn, model)

    reports: list[Report] = []
    for scenario in scenarios(outputs):
        try:
            report = _hear(trial, fn, reference, scenario)
        except RuntimeError as error:
            if not reports:
                raise
            if not faults:
                message = f"with {scenario.description}, backward raises: {describe_error(error)}."
                faults = [Cause("backward", "fn", message, "Call .contiguous() on grad_output.")]
            break
        reports.append(report)
        if not report.ok:
            reports = [
                replace(report, notes=(f"Found with {scenario.description}.", *report.notes))
            ]
            break
    report = max(reports, key=lambda r: r.verdict.severity)
    if not faults:
        return report
    if report.verdict.severity < Verdict.MISMATCH.severity:
        report = replace(
            report,
            verdict=Verdict.MISMATCH,
            summary="the function is not safe inside a larger graph.",
        )
    return replace(report, causes=(*faults, *(c for c in report.causes if c.code != "backward")))


def _callable(name: str, function: Any) -> Function:
    is_class = isinstance(function, type) and issubclass(function, torch.autograd.Function)
    result: Function = function.apply if is_class else function
    require_function(name, result, "(*inputs)")
    return result


def _checked_outputs(
    trial: Trial, model: Inputs, fn: Function, reference: Function | None
) -> list[Tensor]:
    with trial.sandbox():
        outputs, expected = (outputs_of(f(*model.fresh()[0])) for f in (fn, reference or fn))
    if not any(output.requires_grad for output in outputs):
        raise ValueError(
            "fn returns no tensor that requires grad, so it has no backward pass to check. Call an "
            "autograd.Function through .apply, and do not detach its result."
        )
    shapes = [[tuple(t.shape) for t in side] for side in (outputs, expected)]
    if shapes[0] != shapes[1]:
        raise ValueError(
            f"fn returns outputs of shapes {shapes[0]}, but reference returns {shapes[1]}. "
            "Make them return the same outputs."
        )
    return outputs


def _hear(trial: Trial, fn: Function, reference: Function | None, scenario: Scenario) -> Report:
    if reference is not None:
        return examine(replace(trial, routes=(scenario.route(reference), scenario.route(fn))))
    if scenario.layout == "dense":
        return _against_differences(trial, fn, scenario)
    # The dense case has been checked, so it is the reference for the same values laid out
    # otherwise.
    routes = scenario.route(_with_private_gradients(fn)), scenario.route(fn)
    trial = replace(
        trial, routes=routes, names=("a contiguous copy of the gradient", trial.names[1])
    )
    report = judge(trial).report
    if report.verdict is not Verdict.MISMATCH:
        return replace(report, verdict=Verdict.IDENTICAL)
    message = (
        "backward gives another result when grad_output is not a contiguous tensor of its own."
    )
    return replace(
        report, causes=(Cause("backward", "fn", message, "Call .contiguous() on grad_output."),)
    )


def _with_private_gradients(fn: Function) -> Function:
    def private(*arguments: Any) -> list[Tensor]:
        outputs = [output.clone() for output in outputs_of(fn(*arguments))]
        for output in outputs:
            if output.requires_grad:
                output.register_hook(lambda g: g.clone(memory_format=torch.contiguous_format))
        return outputs

    return private


def _against_differences(trial: Trial, fn: Function, scenario: Scenario) -> Report:
    route = scenario.route(fn)
    trial = replace(trial, routes=(route, route), names=(trial.names[1], trial.names[1]))
    working, dtype, refusal = trial.run(0).grads, torch.float64, ""
    try:
        trial.run(0, dtype)
    except Exception as error:
        refusal = describe_error(error)
    rows = Differences(trial, fn, scenario, None if refusal else dtype).rows()
    verdict = max((row.verdict for row in rows.values()), key=lambda v: v.severity)
    allowed = max(
        (row.allowed for row in rows.values() if row.allowed and row.allowed < 1), default=1.0
    )
    evidence = (
        f"fn fails in float64 ({refusal}), so the finite differences were taken in its "
        "own precision. "
        "This check is less sensitive."
        if refusal
        else "float64 finite differences in four directions an input, with an error estimate."
    ) + f" It misses a relative error below about {allowed:.0e}."
    bad = [name for name, row in rows.items() if row.verdict is Verdict.MISMATCH]
    causes = nonfinite_op(trial, 0) if verdict is Verdict.NONFINITE else []
    if absent := [name for name in bad if working[name] is None]:
        message = f"backward gives None for {listing(absent)}, on which the outputs depend."
        causes.append(Cause("missing_gradient", listing(absent), message, "Return its gradient."))
    if wrong := [name for name in bad if name not in absent]:
        message = f"the gradient for {listing(wrong)} is not the derivative of the forward pass."
        causes.append(
            Cause("backward", listing(wrong), message, "Check the formula for that input.")
        )
    if verdict is Verdict.PRECISION_LOSS:
        lost = listing([name for name, row in rows.items() if row.verdict is verdict])
        message = "the formula is right in float64, but loses its digits in the working precision."
        causes.append(
            Cause("ill_conditioned", lost, message, "Use a wider dtype or a stabler formula.")
        )
    details = {
        Verdict.NONFINITE: "the gradient",
        Verdict.PRECISION_LOSS: "has damaged the gradient",
    }
    summary = summary_of(
        verdict, ("the backward pass", "finite differences"), details.get(verdict, "")
    )
    return Report(verdict, summary, evidence, rows, tuple(causes))
