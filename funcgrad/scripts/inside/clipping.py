"""Sees gradients being clipped while they are still scaled, or before they are complete."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from funcgrad.pytorch.private import local_tensor, storage_key, unobserved
from funcgrad.pytorch.source import called_function, script_line
from funcgrad.replay.mode import Op, Proceed, tensors_of
from funcgrad.runs.finding import Finding

_CLIPS = {"mul_", "_foreach_mul_", "clamp_", "_foreach_clamp_min_"}


def holds_gradient(parameter: Tensor) -> bool:
    with unobserved():
        return parameter.grad is not None and bool(local_tensor(parameter.grad).to_dense().any())


class Clipping:
    def __init__(self) -> None:
        self.params: Mapping[str, Tensor] = {}
        self.scale: float | None = None
        self.faults: dict[str, Finding] = {}
        self._clipped: dict[str, tuple[str, str]] = {}
        """The line and the function, for the gradients that no optimizer has been handed yet."""
        self._added_to: set[str] = set()
        self._places: dict[int, list[str]] | None = None

    def __call__(self, op: Op, proceed: Proceed) -> Any:
        if op.name == "_amp_foreach_non_finite_check_and_unscale_":
            self.unscaled(self._names(op.args[0]), 1 / float(op.args[2]))
        elif op.name in _CLIPS and "clip_grad" in called_function():
            self._clip(self._names(op.args[0]))
        return proceed(op)

    def unscaled(self, names: Iterable[str], scale: float) -> None:
        if scale == 1:
            return
        self.scale = scale
        for name in self._clipped.keys() & names:
            self._fault(name, "clips scaled", scale=scale)

    def note_backward(self) -> None:
        self._clipped = {k: v for k, v in self._clipped.items() if holds_gradient(self.params[k])}
        self._added_to, self._places = set(self._clipped), None

    def handed(self, names: Iterable[str]) -> None:
        for name in names:
            self._clipped.pop(name, None)
            self._added_to.discard(name)

    def _clip(self, names: list[str]) -> None:
        for name in self._added_to.intersection(names):
            self._fault(name, "clips each micro-batch")
        self._clipped |= dict.fromkeys(names, (script_line(), called_function()))

    def _fault(self, name: str, claim: str, **facts: Any) -> None:
        line, function = self._clipped[name]
        finding = Finding("grad_edited", line, (claim,), {"function": function, **facts})
        self.faults.setdefault(claim, finding)

    def _names(self, grads: Any) -> list[str]:
        keys = [storage_key(g) for g in tensors_of(grads) if g.layout == torch.strided]
        if self._places is None or not self._places.keys() >= set(keys):
            self._places = {}
            for name, parameter in self.params.items():
                if parameter.grad is not None and parameter.grad.layout == torch.strided:
                    key = storage_key(local_tensor(parameter.grad))
                    self._places.setdefault(key, []).append(name)
        return [name for key in set(keys) for name in self._places.get(key, ())]
