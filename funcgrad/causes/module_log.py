"""Observes modules' inputs, outputs and output gradients."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from funcgrad.inputs.batch import tensors_in
from funcgrad.judge.measure import flat
from funcgrad.pytorch.private import running_node, transform_level, unobserved
from funcgrad.pytorch.source import hookable_modules, module_label

Observer = Callable[[str, Tensor], None]


@contextmanager
def observing(model: nn.Module, before: Observer, after: Observer) -> Iterator[None]:
    """Call back with a module's label and first tensor argument, then its first float output."""

    def call(observer: Observer, label: str, tensors: list[Tensor]) -> None:
        tensors = [t for t in tensors if t.layout == torch.strided and t.numel()]
        if tensors and not transform_level():
            with unobserved():
                observer(label, tensors[0])

    def enter(label: str, _: nn.Module, args: Any, kwargs: Any) -> None:
        call(before, label, tensors_in((args, kwargs)))

    def leave(label: str, _: nn.Module, args: Any, output: Any) -> None:
        call(after, label, [t for t in tensors_in(output) if t.is_floating_point() and t.ndim])

    with ExitStack() as stack:
        for name, module in hookable_modules(model):
            label = module_label(name, module)
            stack.enter_context(
                module.register_forward_pre_hook(partial(enter, label), with_kwargs=True)
            )
            stack.enter_context(module.register_forward_hook(partial(leave, label)))
        yield


_zeros = partial(torch.zeros, dtype=torch.float64, device="cpu")


@dataclass
class Summary:
    """Sums over all of a module's calls, so that splitting or shuffling a batch changes nothing."""

    shapes: list[tuple[int, ...]] = field(default_factory=list)
    inputs: Tensor = field(default_factory=lambda: _zeros(4))
    outputs: Tensor = field(default_factory=lambda: _zeros(4))
    gradient: Tensor = field(default_factory=lambda: _zeros(3))
    """Two linear functions of the output's gradient, and its size."""


def _finite(tensor: Tensor) -> Tensor:
    return flat(tensor).double().nan_to_num(0.0, 0.0, 0.0)


def _moments(tensor: Tensor) -> Tensor:
    x = _finite(tensor)
    return torch.stack([x.new_tensor(len(x)), x.sum(), x.abs().sum(), x @ x]).cpu()


def moments_differ(a: Tensor, b: Tensor, tolerance: float) -> bool:
    if not (a[0] and b[0]) or (max(a[0], b[0]) % min(a[0], b[0])):
        return False  # The routes saw different amounts of data, which cannot be compared.
    a, b = a / a[0], b / b[0]
    return bool(((a - b).abs() > tolerance * torch.maximum(a, b)[[0, 2, 2, 3]]).any())


class ModuleLog:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._all: dict[str, Summary] = {}
        self.modules: dict[str, Summary] = {}
        """In the order in which they first returned."""

    def watching(self) -> Any:
        return observing(self._model, self._before, self._after)

    @property
    def group_sizes(self) -> list[int]:
        """The length of the input at each call of the first module that the route calls."""
        first = next(iter(self._all.values()), Summary())
        return [shape[0] for shape in first.shapes if shape]

    def _before(self, label: str, x: Tensor) -> None:
        if running_node() is None:  # Not a checkpoint's second run.
            summary = self._all.setdefault(label, Summary())
            summary.shapes.append(tuple(x.shape))
            summary.inputs += _moments(x)

    def _after(self, label: str, out: Tensor) -> None:
        summary = self.modules.setdefault(label, self._all.setdefault(label, Summary()))
        if running_node() is None:
            summary.outputs += _moments(out)
        if out.requires_grad:
            out.register_hook(partial(self._gradient, summary, _finite(out)))

    def _gradient(self, summary: Summary, out: Tensor, grad: Tensor | None) -> None:
        if grad is not None and not transform_level():
            with unobserved():
                g = _finite(grad)
                summary.gradient += torch.stack(
                    [g @ (3 * out).cos(), g @ (5 * out).sin(), g.norm()]
                ).cpu()
