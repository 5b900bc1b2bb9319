"""Follows a NaN or an infinity in a gradient back to the op that made it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from funcgrad.inputs.batch import tensors_in
from funcgrad.pytorch.modes import unobserved
from funcgrad.replay.context import RunContext
from funcgrad.replay.mode import Op, Proceed


@dataclass(frozen=True)
class Origin:
    infinity: str = ""
    nan: str = ""
    """The sites at which each kind first appeared."""
    deliberate: bool = False
    given: str = ""
    """What held it before the run began, if no op made it."""


def _nonfinite(tree: Any) -> list[Tensor]:
    tensors = [t for t in tensors_in(tree) if t.layout == torch.strided and not t.is_meta]
    floats = [t for t in tensors if t.is_floating_point() or t.is_complex()]
    return [t for t in floats if not t.isfinite().all()]


@contextmanager
def nonfinite(context: RunContext) -> Iterator[list[Origin]]:
    """Masks hold infinities on purpose, so only what reaches a gradient is blamed."""
    origins: WeakKeyDictionary[Any, Origin] = WeakKeyDictionary()
    for name, value in {**context.model.state_dict(), "": context.inputs}.items():
        for tensor in _nonfinite(value):
            origins[tensor.untyped_storage()] = Origin(given=repr(name) if name else "the batch")
    grads: list[Origin] = []

    def origin_of(op: Op, parents: list[Origin], had_nan: bool, has_nan: bool) -> Origin:
        parent = min(parents, key=lambda origin: origin.deliberate, default=None)
        if parent is not None and (had_nan or not has_nan):
            return parent
        site = context.locator.site(op.name)
        if not has_nan:
            asked = any(isinstance(a, float) and math.isinf(a) for a in op.args)
            return Origin(infinity=site, deliberate=asked)
        if parent is not None and not parent.infinity:
            return parent
        return Origin(parent.infinity if parent else "", site, bool(parent and parent.deliberate))

    def hook(op: Op, proceed: Proceed) -> Any:
        if op.is_view or "empty" in op.name:
            return proceed(op)
        overwrites = op.name in ("copy_", "fill_", "zero_") or op.name.endswith("_like")
        bad = _nonfinite((op.args[overwrites:], op.kwargs))
        with_nan = [t for t in bad if t.isnan().any()]
        parents = [origins.get(t.untyped_storage(), Origin()) for t in with_nan or bad]
        if op.name.startswith("_amp_foreach"):  # The scaler may clear them before the run ends.
            grads.extend(parents)
        result = proceed(op)
        context.locator.mark()
        for tensor in _nonfinite(op.written if result is None else result):
            origin = origin_of(op, parents, bool(with_nan), bool(tensor.isnan().any()))
            origins[tensor.untyped_storage()] = origin
        return result

    def note(*_: Any) -> None:
        with unobserved():
            found = _nonfinite([p.grad for p in context.params.values()])
            grads.extend(origins.get(grad.untyped_storage(), Origin()) for grad in found)

    context.mode.add(hook)
    with register_optimizer_step_pre_hook(note):
        yield grads
    note()
