"""Whole training steps: the gradient that an optimizer was handed, and how it was clipped."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from funcgrad.pytorch.private import is_dtensor, local_tensor, running_node, storage_key, unobserved
from funcgrad.pytorch.source import called_function
from funcgrad.replay.context import RunContext
from funcgrad.replay.mode import Op, Proceed, tensors_of
from funcgrad.runs.measure import FINE_SKETCH, SKETCH, condensed, on_host
from funcgrad.runs.shards import Part, part_of, sketch_of_part

Kept = tuple[Tensor, Tensor]
"""A gradient as the request wants it, and its sketch."""


class _Applied(NamedTuple):
    kept: Kept
    factor: float | None
    """By which it was clipped before, if that happened once."""


class Steps:
    def __init__(self, context: RunContext, keep: str) -> None:
        self._context, self._keep = context, keep
        self._names = {id(p): name for name, p in context.params.items()}
        self._places = {_place(p): name for name, p in context.params.items()}
        self._applied: dict[str, _Applied] = {}
        self._stepped: set[str] = set()
        self._written: set[str] = set()
        """By an optimizer and by hand, since the last op of a backward pass."""
        self._by_hand: dict[str, Kept] = {}
        """Each gradient at the time when something else than an optimizer wrote the parameter."""
        self._factors: dict[str, float] = {}
        self._clipped_once = True
        self._strangers: set[int] = set()
        self.parts: dict[str, Part] = {}
        self.first_steps_count = False
        """Whether each gradient is the one that an optimizer was handed first, whatever follows."""

    def gradients(self) -> dict[str, Kept]:
        """What each parameter's last step applied, or else what `.grad` holds."""
        applied = {name: step.kept for name, step in self._counted().items()}
        left = self._read(name for name in self._context.params if name not in applied)
        if not any(left[name][0].any() for name in self._by_hand if name in left):
            left |= self._by_hand
        return left | applied

    def _counted(self) -> dict[str, _Applied]:
        """A route that goes on to another backward pass and stops there, means that gradient."""
        if self.first_steps_count or self._stepped:
            return self._applied
        grads = (self._context.params[name].grad for name in self._applied)
        with unobserved():
            left = any(g is not None and local_tensor(g).to_dense().any() for g in grads)
        return {} if left else self._applied

    def clipping(self) -> dict[str, float]:
        counted = self._counted()
        factors = {k: self._factor(k) for k in self._factors} | {
            name: step.factor for name, step in counted.items()
        }
        known = {name: factor for name, factor in factors.items() if factor is not None}
        return known if all(0 < factor <= 1 for factor in known.values()) else {}

    def _factor(self, name: str) -> float | None:
        return self._factors.get(name) if self._clipped_once else None

    def left_out(self) -> list[str]:
        lines = []
        if self._applied and not self._counted():
            lines.append(
                "What the route's optimizer steps applied: it ends with another backward pass, "
                "and the gradient of that was judged."
            )
        if self._strangers and not self.first_steps_count:
            lines.append(
                f"{len(self._strangers)} of the optimizers' tensors, which are not parameters of "
                "model. To judge them too, pass an nn.ModuleList that holds them and the model."
            )
        return lines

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
            if calls == 1:
                self.hand_to(optimizer)
            # A line search calls it again at other weights, and that is still the same step.
            self._stepped.update(self._applied)
            return loss

        return watched

    def hand_to(self, optimizer: Optimizer) -> None:
        held = [p for group in optimizer.param_groups for p in group["params"]]
        own = {*self._names, *map(id, self._context.model.parameters())}
        self._strangers |= {id(p) for p in held if id(p) not in own and p.grad is not None}
        names = [self._names[id(p)] for p in held if id(p) in self._names]
        # A fused optimizer takes the gradients still scaled, and the scale beside them.
        self._apply(names, getattr(optimizer, "grad_scale", None))

    def _apply(self, names: Collection[str], scale: Tensor | None = None) -> None:
        wanted = [k for k in names if not (self.first_steps_count and k in self._applied)]
        for name, kept in self._read(wanted, scale).items():
            self._applied[name] = _Applied(kept, self._factor(name))
            self._stepped.add(name)
            self._factors.pop(name, None)
        self._clipped_once |= not self._factors

    def _read(self, names: Iterable[str], scale: Tensor | None = None) -> dict[str, Kept]:
        found = {}
        with unobserved():
            for name in names:
                grad = self._context.params[name].grad
                if grad is None:
                    continue
                values = self._context.exact(grad).to_dense()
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
        if running_node() is not None:
            self._stepped.clear()
            self._written.clear()
            self._clipped_once &= not self._factors
        elif op.written and not self.first_steps_count:
            self._note_writes(op.written)
        if op.name in ("mul_", "_foreach_mul_") and "clip_grad" in called_function():
            self._note_clipping(tensors_of(op.args[0]), op.args[1])
        result = proceed(op)
        if op.name == "_amp_foreach_non_finite_check_and_unscale_" and op.args[1].any():
            self._apply(self._context.params)  # The scaler will skip the step.
        return result

    def _note_writes(self, tensors: list[Tensor]) -> None:
        written = {self._places[place] for place in map(_place, tensors) if place in self._places}
        if names := written - self._stepped - self._written:
            self._by_hand |= self._read(names)
            self._written |= names

    def _note_clipping(self, grads: list[Tensor], factor: Any) -> None:
        if not isinstance(factor, Tensor):
            return
        clipped = {_place(grad) for grad in grads}
        value = float(self._context.exact(factor))
        for name, parameter in self._context.params.items():
            if parameter.grad is not None and _place(parameter.grad) in clipped:
                self._clipped_once &= name not in self._factors
                self._factors[name] = value


def _place(tensor: Tensor) -> object:
    tensor = local_tensor(tensor)
    if tensor.layout != torch.strided:
        return id(tensor)
    return storage_key(tensor), tensor.storage_offset()
