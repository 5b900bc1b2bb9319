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
from funcgrad.pytorch.private import running_node, transform_level, unobserved
from funcgrad.pytorch.source import hookable_modules, module_label
from funcgrad.replay.scene import Scene
from funcgrad.runs.measure import flat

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


@dataclass
class Modules:
    called: dict[str, Summary] = field(default_factory=dict)
    returned: dict[str, Summary] = field(default_factory=dict)
    """The same, in the order in which they first returned."""

    @property
    def group_sizes(self) -> list[int]:
        """The length of the input at each call of the first module that the route calls."""
        first = next(iter(self.called.values()), Summary())
        return [shape[0] for shape in first.shapes if shape]


@contextmanager
def module_log(scene: Scene) -> Iterator[Modules]:
    log = Modules()

    def before(label: str, x: Tensor) -> None:
        if running_node() is None:  # Not a checkpoint's second run.
            summary = log.called.setdefault(label, Summary())
            summary.shapes.append(tuple(x.shape))
            summary.inputs += _moments(scene.exact(x))

    def after(label: str, out: Tensor) -> None:
        summary = log.returned.setdefault(label, log.called.setdefault(label, Summary()))
        if running_node() is None:
            summary.outputs += _moments(scene.exact(out))
        if out.requires_grad:
            out.register_hook(partial(gradient, summary, _finite(scene.exact(out))))

    def gradient(summary: Summary, out: Tensor, grad: Tensor | None) -> None:
        if grad is not None and not transform_level():
            with unobserved():
                g = _finite(scene.exact(grad))
                marks = [g @ (3 * out).cos(), g @ (5 * out).sin(), g.norm()]
                summary.gradient += torch.stack(marks).cpu()

    with observing(scene.model, before, after):
        yield log


@contextmanager
def first_calls(scene: Scene) -> Iterator[dict[tuple[str, str], Tensor]]:
    """Sketches of each module's input and output and of their gradients, in order of time."""
    seen: dict[tuple[str, str], Tensor] = {}

    def gradient(key: tuple[str, str], grad: Tensor | None) -> None:
        if grad is not None and key not in seen:
            seen[key] = scene.sketch(grad)

    def value(kind: str, label: str, tensor: Tensor) -> None:
        if (label, kind) not in seen and tensor.is_floating_point():
            seen[label, kind] = scene.sketch(tensor)
            if tensor.requires_grad:
                tensor.register_hook(partial(gradient, (label, f"{kind} gradient")))

    with observing(scene.model, partial(value, "input"), partial(value, "output")):
        yield seen
