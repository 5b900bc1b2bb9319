"""Whole training steps: the gradient that an optimizer was handed, and how it was clipped."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from funcgrad.pytorch.private import is_dtensor, local_tensor, running_node, storage_key, unobserved
from funcgrad.pytorch.source import called_function
from funcgrad.replay.mode import Op, Proceed, tensors_of
from funcgrad.replay.scene import Scene
from funcgrad.runs.measure import FINE_SKETCH, SKETCH, condensed, on_host
from funcgrad.runs.shards import Part, part_of, sketch_of_part

Kept = tuple[Tensor, Tensor]
"""A gradient as the request wants it, and its sketch."""


class Steps:
    def __init__(self, scene: Scene, keep: str) -> None:
        self._scene, self._keep = scene, keep
        self._names = {id(p): name for name, p in scene.params.items()}
        self._handed: dict[int, dict[str, Kept]] = {}
        """By optimizer, at its last step."""
        self._factors: dict[str, float] = {}
        self._clipped_once = True
        self.parts: dict[str, Part] = {}
        self.first_steps_count = False
        """Whether each gradient is the one that an optimizer was handed first, whatever follows."""

    def gradients(self) -> dict[str, Kept]:
        """What `.grad` holds; where it was cleared after a step, what that step was handed."""
        if self.first_steps_count:
            first = {k: kept for h in reversed(self._handed.values()) for k, kept in h.items()}
            return self._read(name for name in self._scene.params if name not in first) | first
        found = self._read(self._scene.params)
        for handed in self._handed.values():
            if not any(found[name][0].any() for name in handed if name in found):
                found |= handed
        return found

    def clipping(self) -> dict[str, float]:
        usable = self._clipped_once and all(0 < c <= 1 for c in self._factors.values())
        return self._factors if usable else {}

    def before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        """An optimizer's pre-hook. With a closure, the gradients only exist once that has run."""
        closure = kwargs.get("closure", args[1] if args[1:] else None)
        if not callable(closure):
            self.hand_to(optimizer)
            return None
        watched = self._handing(closure, optimizer)
        if "closure" in kwargs:
            return args, {**kwargs, "closure": watched}
        return (args[0], watched, *args[2:]), kwargs

    def _handing(self, closure: Callable[[], Any], optimizer: Optimizer) -> Callable[[], Any]:
        calls = 0

        def watched() -> Any:
            nonlocal calls
            loss = closure()
            calls += 1
            if calls == 1:  # A line search calls it again at other weights.
                self.hand_to(optimizer)
            return loss

        return watched

    def hand_to(self, optimizer: Optimizer) -> None:
        held = [id(p) for group in optimizer.param_groups for p in group["params"]]
        names = [self._names[key] for key in held if key in self._names]
        # A fused optimizer takes the gradients still scaled, and the scale beside them.
        handed = self._read(names, getattr(optimizer, "grad_scale", None))
        self._handed.setdefault(id(optimizer), {}).update(handed)

    def _read(self, names: Iterable[str], scale: Tensor | None = None) -> dict[str, Kept]:
        found = {}
        with unobserved():
            for name in names:
                grad = self._scene.params[name].grad
                if grad is None:
                    continue
                values = self._scene.exact(grad).to_dense()
                if scale is not None:
                    values = values / scale.to(values.device)
                found[name] = self._kept(values, part_of(grad))
                if is_dtensor(grad):
                    self.parts[name] = part_of(grad)
            return self._on_host(found)

    def _on_host(self, found: dict[str, Kept]) -> dict[str, Kept]:
        sketches = on_host([sketched for _, sketched in found.values()])
        grads = sketches if self._keep == "sketch" else [grad for grad, _ in found.values()]
        if self._keep != "whole":
            grads = on_host(grads)
        return dict(zip(found, zip(grads, sketches, strict=True), strict=True))

    def _kept(self, values: Tensor, part: Part) -> Kept:
        sketched = sketch_of_part(values, part, SKETCH)
        if self._keep == "fine sketch":
            return sketch_of_part(values, part, FINE_SKETCH), sketched
        if self._keep == "sketch":
            return sketched, sketched
        return values.clone() if self._keep == "whole" else condensed(values), sketched

    def __call__(self, op: Op, proceed: Proceed) -> Any:
        if self._factors and running_node() is not None:
            self._clipped_once = False
        if op.name in ("mul_", "_foreach_mul_") and "clip_grad" in called_function():
            self._note_clipping(tensors_of(op.args[0]), op.args[1])
        result = proceed(op)
        if op.name == "_amp_foreach_non_finite_check_and_unscale_" and op.args[1].any():
            self._handed[0] = self._read(self._scene.params)  # The scaler will skip the step.
        return result

    def _note_clipping(self, grads: list[Tensor], factor: Any) -> None:
        if not isinstance(factor, Tensor):
            return
        clipped = {_place(grad) for grad in grads}
        value = float(self._scene.exact(factor))
        for name, parameter in self._scene.params.items():
            if parameter.grad is not None and _place(parameter.grad) in clipped:
                self._clipped_once &= name not in self._factors
                self._factors[name] = value


def _place(tensor: Tensor) -> object:
    tensor = local_tensor(tensor)
    if tensor.layout != torch.strided:
        return id(tensor)
    return storage_key(tensor), tensor.storage_offset()
