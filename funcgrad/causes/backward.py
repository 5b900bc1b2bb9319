"""The forward passes agree, and the backward passes do not."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from funcgrad.causes.backward_log import DETACHES
from funcgrad.causes.inquiry import Inquiry
from funcgrad.causes.weighting import weighting
from funcgrad.pytorch.source import current_line
from funcgrad.report.data import Cause
from funcgrad.report.tables import listing
from funcgrad.state.preserve import patched

_MAX_SUSPECTS = 8


class _IgnoredContext:
    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad

    def __getattr__(self, name: str) -> Any:
        return lambda *args, **kwargs: None


def _copy(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, Tensor) else value


@contextmanager
def _by_autograd(function: Any) -> Iterator[None]:
    """Replace a Function's backward by the derivative of its own forward."""
    forward, setup = function.forward, function.setup_context
    takes_context = setup is torch.autograd.Function.setup_context

    def keeping_forward(ctx: Any, *args: Any) -> Any:
        ctx.funcgrad_inputs = list(map(_copy, args))
        return forward(ctx, *args)

    def keeping_setup(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.funcgrad_inputs = list(map(_copy, inputs))
        setup(ctx, inputs, output)

    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        needs = ctx.needs_input_grad
        leaves = {i: x.requires_grad_() for i, x in enumerate(ctx.funcgrad_inputs) if needs[i]}
        with torch.enable_grad():
            args = [x.clone() if isinstance(x, Tensor) else x for x in ctx.funcgrad_inputs]
            result = forward(_IgnoredContext(needs), *args) if takes_context else forward(*args)
        outputs = result if isinstance(result, tuple) else (result,)
        live = [
            (o, g) for o, g in zip(outputs, grads, strict=True) if g is not None and o.requires_grad
        ]
        found = torch.autograd.grad(
            [o for o, _ in live], list(leaves.values()), [g for _, g in live]
        )
        return tuple(dict(zip(leaves, found, strict=True)).get(i) for i in range(len(args)))

    with ExitStack() as stack:
        name, keeping = (
            ("forward", keeping_forward) if takes_context else ("setup_context", keeping_setup)
        )
        stack.enter_context(patched(function, name, staticmethod(keeping)))
        stack.enter_context(patched(function, "backward", staticmethod(backward)))
        yield


class _Reattached(TorchFunctionMode):
    def __init__(self, line: str) -> None:
        super().__init__()
        self._line = line

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in DETACHES and current_line() == self._line:
            return args[0]
        return func(*args, **(kwargs or {}))


def _own_functions(inquiry: Inquiry) -> dict[type, str]:
    """PyTorch's own Functions, such as checkpoints, have no forward that autograd could follow."""
    functions = inquiry.traces[0].backward.functions | inquiry.traces[1].backward.functions
    return {f: place for f, place in functions.items() if not f.__module__.startswith("torch.")}


def _helps(before: Inquiry, after: Inquiry) -> bool:
    """Whether the gap shrinks or gets an exact explanation: two bugs may partly cancel."""
    a, b = after.grads
    return (
        after.gap(a, b) < before.gap(*(trace.final for trace in before.traces))
        or after.factor(a, b) is not None
        or weighting(after, after.grads) is not None
    )


def proven_backward(inquiry: Inquiry) -> tuple[list[Cause], Inquiry]:
    """Functions and detaches whose repair closes the gap, and the inquiry after those repairs."""
    causes = []
    for function, place in list(_own_functions(inquiry).items())[:_MAX_SUSPECTS]:
        with suppress(Exception):  # Its forward is no PyTorch code.
            repaired = inquiry.under(partial(_by_autograd, function))
            moved = [
                bool(inquiry.apart(a.final, b.final))
                for a, b in zip(inquiry.traces, repaired.traces, strict=True)
            ]
            # A Function that both routes use, and that is no derivative in either, is meant so.
            if inquiry.open and (
                not repaired.open or (sum(moved) == 1 and _helps(inquiry, repaired))
            ):
                name = f"{function.__name__}.backward"
                outcome = "another gap remains" if repaired.open else "the routes agree"
                message = (
                    f"{name} is not the derivative of its forward. With autograd in its "
                    f"place, {outcome}."
                )
                remedy = (
                    "Check its formula, and that it reads all of grad_output and writes to neither "
                    "that nor a saved tensor. funcgrad.check_backward tests it alone."
                )
                causes.append(Cause("backward", f"{name}, from {place}", message, remedy))
                inquiry = repaired
    for side in (1, 0):
        cuts, others = (inquiry.traces[s].backward.cuts for s in (side, 1 - side))
        lines = [c.line for key, c in cuts.items() if c.how == "detach" and key not in others]
        for line in lines[:_MAX_SUSPECTS] if inquiry.open else ():
            with suppress(Exception):
                if not inquiry.apart(
                    inquiry.rerun(side, partial(_Reattached, line)), inquiry.grads[1 - side]
                ):
                    message = (
                        f"the losses agree, but {inquiry.trial.names[side]} detaches a tensor, and "
                        "loses the gradient that flows through it. Without that, the routes agree."
                    )
                    remedy = (
                        "Keep the tensor in the graph; across processes, use a "
                        "differentiable gather."
                    )
                    causes.append(Cause("backward", f"detach at {line}", message, remedy))
                    inquiry.names = []
                    return causes, inquiry
    return causes, inquiry


def located_backward(inquiry: Inquiry) -> list[Cause]:
    """Where the gradients part, going from the loss towards the input."""
    a, b = (trace.modules.modules for trace in inquiry.traces)
    scales = [factor or 1.0 for factor in inquiry.factors]
    where, agreed = "", "the loss"
    for label in reversed([label for label in a if label in b]):
        x, y = a[label].gradient * scales[0], b[label].gradient * scales[1]
        if not (x[2] and y[2]):
            continue
        if (x - y)[:2].abs().max() > inquiry.tolerance * max(abs(x[2]), abs(y[2])):
            where = f"between the output of {label} and {agreed}"
            break
        agreed = f"the output of {label}"
    where = where or listing(inquiry.open)
    message = f"the losses agree, and the gradients do not. They part {where}."
    if not where.startswith("between"):
        message = f"the losses agree, and only the gradients of {where} differ."
    if functions := _own_functions(inquiry):
        suspects = ", ".join(f"{f.__name__}.backward" for f in list(functions)[:3])
        message += f" Hand-written backward passes in the graph: {suspects}."
        where += f"; {suspects}"
    remedy = "Look there for an autograd.Function, a hook, a detach, or a write through .data."
    return [Cause("backward", where, message, remedy)]
