"""Puts autograd in the place of a hand-written backward pass."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from funcgrad.replay.observers.backward_log import full_name
from funcgrad.replay.scene import Scene
from funcgrad.state.preserve import patched


@contextmanager
def by_autograd(scene: Scene, name: str) -> Iterator[None]:
    """For every `autograd.Function` with this full name."""
    kinds: list[type] = [torch.autograd.Function]
    for kind in kinds:
        kinds += kind.__subclasses__()
    with ExitStack() as stack:
        for kind in dict.fromkeys(kinds):
            if full_name(kind) == name:
                stack.enter_context(_by_autograd(kind))
        yield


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
