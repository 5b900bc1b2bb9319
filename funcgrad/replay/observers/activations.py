"""Observes whole activations, to see how far a change of one sample spreads."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from funcgrad.pytorch.private import running_node, unobserved
from funcgrad.replay.observers.module_log import observing
from funcgrad.replay.scene import Scene

_MARKS = 4


@dataclass
class Activations:
    """Each module's input, output and output gradient at its first call, and marks of all calls."""

    inputs: dict[str, Tensor] = field(default_factory=dict)
    outputs: dict[str, Tensor] = field(default_factory=dict)
    grads: dict[str, Tensor] = field(default_factory=dict)
    calls: dict[str, list[tuple[Tensor, Tensor]]] = field(default_factory=dict)

    def rows(self, label: str) -> tuple[Tensor, Tensor] | None:
        """For every row of every call: marks of the output, and of its gradient."""
        if label not in self.calls:
            return None
        outputs, grads = zip(*self.calls[label], strict=True)
        return torch.cat(outputs), torch.cat(grads)


@contextmanager
def activations(scene: Scene) -> Iterator[Activations]:
    seen = Activations()

    def before(label: str, x: Tensor) -> None:
        if label not in seen.inputs:
            seen.inputs[label] = scene.exact(x).clone()

    def after(label: str, out: Tensor) -> None:
        if label not in seen.outputs:
            seen.outputs[label] = scene.exact(out).clone()
        if out.requires_grad:
            marks = _marks(scene.exact(out))
            calls = seen.calls.setdefault(label, [])
            calls.append((marks, torch.zeros_like(marks)))
            first = len(calls) == 1 and running_node() is None
            out.register_hook(partial(arrive, label, calls[-1][1], first))

    def arrive(label: str, marks: Tensor, first: bool, grad: Tensor | None) -> None:
        if grad is not None:
            with unobserved():
                marks += _marks(scene.exact(grad))
                if first:
                    seen.grads[label] = scene.exact(grad) + seen.grads.get(label, 0)

    with observing(scene.model, before, after):
        yield seen


def _marks(tensor: Tensor) -> Tensor:
    """A few numbers for each row, by which it is known again."""
    rows = tensor.detach().reshape(len(tensor), -1).cpu().double().nan_to_num(0, 0, 0)
    steps = torch.arange(1, rows.shape[1] * _MARKS + 1, dtype=torch.float64, device="cpu")
    return rows @ steps.square().sin().view(-1, _MARKS)
