"""Follows a NaN or an infinity in a gradient back to the op that made it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from funcgrad.inputs.batch import tensors_in
from funcgrad.judge.trial import Trial
from funcgrad.pytorch.private import TorchDispatchMode, op_name, unobserved
from funcgrad.pytorch.source import Locator
from funcgrad.report.data import Cause


@dataclass(frozen=True)
class _Origin:
    infinity: str = ""
    nan: str = ""
    """The sites at which each kind first appeared. Both are empty for what came from outside."""
    deliberate: bool = False


def _floats(tree: Any) -> list[Tensor]:
    tensors = [t for t in tensors_in(tree) if t.layout == torch.strided and not t.is_meta]
    return [t for t in tensors if t.is_floating_point() or t.is_complex()]


class _Tracker(TorchDispatchMode):
    """Masks hold infinities on purpose, so only what reaches a gradient is blamed."""

    def __init__(self, locator: Locator) -> None:
        super().__init__()
        self._locator = locator
        self.origins: WeakKeyDictionary[Any, _Origin] = WeakKeyDictionary()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = op_name(func)
        if func.is_view or "empty" in name:
            return func(*args, **(kwargs or {}))
        with unobserved():
            overwrites = name in ("copy_", "fill_", "zero_") or name.endswith("_like")
            bad = [t for t in _floats((args[overwrites:], kwargs)) if not t.isfinite().all()]
            with_nan = [t for t in bad if t.isnan().any()]
            parents = [self.origins.get(t.untyped_storage(), _Origin()) for t in with_nan or bad]
        result = func(*args, **(kwargs or {}))
        self._locator.mark()
        with unobserved():
            for tensor in _floats(args[0] if result is None and args else result):
                if not tensor.isfinite().all():
                    asked = any(isinstance(a, float) and abs(a) == float("inf") for a in args)
                    origin = self._origin(
                        name, parents, bool(with_nan), bool(tensor.isnan().any()), asked
                    )
                    self.origins[tensor.untyped_storage()] = origin
        return result

    def _origin(
        self, name: str, parents: list[_Origin], had_nan: bool, has_nan: bool, asked: bool
    ) -> _Origin:
        parent = min(parents, key=lambda origin: origin.deliberate, default=None)
        if parent is not None and (had_nan or not has_nan):
            return parent
        site = self._locator.site(name)
        if not has_nan:
            return _Origin(infinity=site, deliberate=asked)
        if parent is not None and not parent.infinity:
            return parent
        return _Origin(parent.infinity if parent else "", site, bool(parent and parent.deliberate))


def nonfinite_op(trial: Trial, side: int) -> list[Cause]:
    found: list[_Origin | None] = []

    @contextmanager
    def watch() -> Iterator[None]:
        locator = Locator(trial.model)
        with locator.following(), _Tracker(locator) as tracker:
            yield
        grads = _floats([p.grad for p in trial.params.values()])
        found.extend(
            tracker.origins.get(g.untyped_storage()) for g in grads if not g.isfinite().all()
        )

    trial.run(side, None, watch)
    origin = next(filter(None, found), None)
    name = trial.names[side]
    if origin is None or origin == _Origin():
        inputs = {
            "the batch": trial.batch,
            **{repr(k): t for k, t in trial.model.state_dict().items()},
        }
        for where, value in inputs.items():
            if not all(t.isfinite().all() for t in _floats(value)):
                message = f"{where} already holds a NaN or an infinity before {name} starts."
                return [
                    Cause(
                        "nonfinite_op", where, message, "Clean it, or find the step that wrote it."
                    )
                ]
        return []
    steps = [f"{origin.infinity} makes an infinity"] if origin.infinity else []
    steps += [f"{origin.nan} makes a NaN"] if origin.nan else []
    remedy = (
        "Keep that op's input in its safe range, with a clamp, an epsilon or a wider "
        "dtype. A branch "
        "that torch.where or a mask discards still takes part in backward."
    )
    where = origin.nan if origin.deliberate and origin.nan else origin.infinity or origin.nan
    return [Cause("nonfinite_op", where, f"in {name}, {'; then '.join(steps)}.", remedy)]
