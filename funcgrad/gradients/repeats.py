"""What becomes of the random state after a call, and the warning for masks that never change."""

from __future__ import annotations

import sys
import traceback
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from funcgrad.gradients.caches import clean_up
from funcgrad.gradients.rows.dense import at_least_single
from funcgrad.inputs.batch import fingerprint
from funcgrad.pytorch.source import user_stacklevel
from funcgrad.state.preserve import Saved, preserved
from funcgrad.state.randomness import RandomState, same_state
from funcgrad.state.reach import Reach


@dataclass(frozen=True)
class _Call:
    states: list[Any]
    """Where the generators that it drew from stood."""
    inputs: bytes

    def repeats(self, earlier: _Call) -> bool:
        same = list(map(type, self.states)) == list(map(type, earlier.states))
        same = same and all(map(same_state, self.states, earlier.states))
        return same and self.inputs != earlier.inputs


_last: WeakKeyDictionary[nn.Module, _Call | None] = WeakKeyDictionary()
"""Each model's last call that drew numbers, or None once it has been warned about."""


class _Advanced(RandomState):
    """Stands for the state that a call has left, which need be neither read nor put back."""

    def __init__(self) -> None:
        pass

    def restore(self) -> None:
        pass


@contextmanager
def preserved_but_for_draws(found: Reach, advance_rng: bool) -> Iterator[Saved]:
    """`preserved`, which with `advance_rng` leaves the generators where the block left them."""
    succeeded = False
    try:
        with preserved(found) as saved:
            yield saved
            if advance_rng:
                saved.random = _Advanced()
        succeeded = True
    finally:
        clean_up(found.modules[0], succeeded)


def warn_of_repeats(
    caller: str, model: nn.Module, params: Mapping[str, Tensor], batch: Any, states: list[Any]
) -> None:
    """`states` are those of the generators that this call drew from and then put back."""
    if not states or _last.get(model, ...) is None or _called_by_a_check():
        return
    # A step of an optimizer moves some parameter's sum, and sums cost no copy to the host.
    with torch.no_grad():
        sums = [p.sum(dtype=at_least_single(p.dtype)) for p in params.values()]
    call, earlier = _Call(states, fingerprint((sums, batch))), _last.get(model)
    _last[model] = call
    if earlier is not None and call.repeats(earlier):
        _last[model] = None
        warnings.warn(
            f"{caller} drew the same random numbers as in its last call, which had other weights "
            "or another batch: it puts the random state back, so dropout masks repeat. In a "
            "training loop, pass advance_rng=True.",
            stacklevel=user_stacklevel(),
        )


def _called_by_a_check() -> bool:
    """Checks repeat a call from one random state on purpose."""
    frames = traceback.walk_stack(sys._getframe())
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in frames)
    return any(module.startswith("funcgrad.checks.") for module in modules)
