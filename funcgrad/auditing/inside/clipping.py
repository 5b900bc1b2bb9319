"""Sees gradients being clipped while they are still scaled, or before they are complete."""

from __future__ import annotations

import inspect
import traceback
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor

from funcgrad.pytorch.private import local_tensor, running_node, storage_key, unobserved
from funcgrad.pytorch.source import called_function, script_line
from funcgrad.replay.mode import Op, Proceed, tensors_of
from funcgrad.runs.finding import Finding

_CLIPS = {"mul_", "_foreach_mul_", "clamp_", "_foreach_clamp_min_"}
_RESCALINGS = {"mul_", "_foreach_mul_", "div_", "_foreach_div_"}
_NORMS = {"linalg_vector_norm", "_foreach_norm", "norm"}
_SMALLEST_LIMIT, _LARGEST_LIMIT = 1e-3, 101.0
"""The range in which the limits lie that people choose for unscaled gradients."""


class _Clip(NamedTuple):
    line: str
    function: str
    limit: float


def _given_limit() -> float:
    """The argument of the PyTorch function that is clipping."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_name.strip("_").startswith("clip_grad"):
            return float(frame.f_locals.get("max_norm", frame.f_locals.get("clip_value", 0.0)))
    return 0.0


def _storages(tensors: list[Tensor]) -> list[Any]:
    return [t.untyped_storage() for t in tensors if t.layout == torch.strided and not t.is_nested]


def holds_gradient(parameter: Tensor) -> bool:
    with unobserved():
        return parameter.grad is not None and bool(local_tensor(parameter.grad).to_dense().any())


class Clipping:
    def __init__(self) -> None:
        self.params: Mapping[str, Tensor] = {}
        self.scale: float | None = None
        self.faults: dict[str, Finding] = {}
        self._clipped: dict[str, _Clip] = {}
        """For the gradients that no optimizer has been handed yet."""
        self._measures: WeakSet[Any] = WeakSet()
        self._has_gradients = False
        self._added_to: set[str] = set()
        self._places: dict[int, list[str]] | None = None

    def __call__(self, op: Op, proceed: Proceed) -> Any:
        if op.name == "_amp_foreach_non_finite_check_and_unscale_":
            self.unscaled(self._names(op.args[0]), 1 / float(op.args[2]))
        elif op.name in _CLIPS and "clip_grad" in called_function():
            self._clip(self._names(op.args[0]), called_function(), _given_limit())
        elif op.name in _RESCALINGS and self._is_measured(op.args[1]):
            self._clip(self._names(op.args[0]), "this line", 0.0)
        result = proceed(op)
        if self._has_gradients and not op.is_view and running_node() is None:
            self._follow(op, result)
        return result

    def unscaled(self, names: Iterable[str], scale: float) -> None:
        if scale == 1:
            return
        self.scale = scale
        for name in self._clipped.keys() & names:
            # A limit that was multiplied by the scale is right for scaled gradients.
            if self._clipped[name].limit < max(_LARGEST_LIMIT, scale * _SMALLEST_LIMIT):
                self._fault(name, "clips scaled", scale=scale)

    def note_backward(self) -> None:
        self._clipped = {k: v for k, v in self._clipped.items() if holds_gradient(self.params[k])}
        self._added_to, self._places = set(self._clipped), None
        self._has_gradients = True

    def handed(self, names: Iterable[str]) -> None:
        for name in names:
            self._clipped.pop(name, None)
            self._added_to.discard(name)

    def _follow(self, op: Op, result: Any) -> None:
        """Hand-written clipping rescales a gradient by a number that comes from its norm."""
        is_measure = op.name in _NORMS and bool(self._names(op.args[0]))
        if self._measures and not is_measure:
            is_measure = any(storage in self._measures for storage in _storages(op.tensors))
        if is_measure and not self._names(op.written):
            self._measures.update(_storages(tensors_of(result)))

    def _is_measured(self, factor: Any) -> bool:
        is_number = isinstance(factor, Tensor) and factor.numel() == 1
        return is_number and factor.untyped_storage() in self._measures and float(factor) != 1

    def _clip(self, names: list[str], function: str, limit: float) -> None:
        for name in self._added_to.intersection(names):
            self._fault(name, "clips each micro-batch")
        self._clipped |= dict.fromkeys(names, _Clip(script_line(), function, limit))

    def _fault(self, name: str, claim: str, **facts: Any) -> None:
        line, function, _ = self._clipped[name]
        finding = Finding("grad_edited", line, (claim,), {"function": function, **facts})
        self.faults.setdefault(claim, finding)

    def _names(self, grads: Any) -> list[str]:
        keys = [storage_key(g) for g in tensors_of(grads) if g.layout == torch.strided]
        if not keys:
            return []
        if self._places is None or not self._places.keys() >= set(keys):
            self._places = {}
            for name, parameter in self.params.items():
                if parameter.grad is not None and parameter.grad.layout == torch.strided:
                    key = storage_key(local_tensor(parameter.grad))
                    self._places.setdefault(key, []).append(name)
        return [name for key in set(keys) for name in self._places.get(key, ())]
