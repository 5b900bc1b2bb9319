"""Running statistics and other buffers: kept as a forward pass leaves them, or put back.

The engines run on copies of the buffers. This reads those copies as the loss returns, whichever
engine runs, and writes to the user's buffers only when a call has succeeded.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from funcgrad.inputs.arguments import LossFn
from funcgrad.pytorch.modes import function_modes_off
from funcgrad.pytorch.modules import saved_buffers, slots_of
from funcgrad.pytorch.source import module_label, user_stacklevel
from funcgrad.pytorch.transforms import physical, transforms_suspended

_warned: WeakSet[nn.Module] = WeakSet()


class Buffers:
    """The values that the last forward pass left in the buffers of some modules."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self.owners = [module for module in modules if slots_of(module)[1]]
        self._values: dict[tuple[nn.Module, str], Tensor] = {}

    def reading(self, loss_fn: LossFn) -> LossFn:
        """`loss_fn`, followed by a look at the buffers."""
        if not self.owners:
            return loss_fn

        def loss_then_buffers(model: Any, batch: Any) -> Any:
            result = loss_fn(model, batch)
            with function_modes_off(), transforms_suspended():
                for module in self.owners:
                    for name, buffer in slots_of(module)[1].items():
                        if buffer is not None:
                            self._values[module, name] = physical(buffer)[0].detach().clone()
            return result

        return loss_then_buffers

    def _changed(self) -> list[tuple[nn.Module, str]]:
        return [
            (module, name)
            for (module, name), value in self._values.items()
            if not _same(slots_of(module)[1].get(name), value)
        ]

    def advance(self) -> None:
        for module, name in self._changed():
            slots, value = slots_of(module)[1], self._values[module, name]
            if _same_kind(slots.get(name), value):
                slots[name].data.copy_(
                    value
                )  # As BatchNorm writes: graphs that saved it stay usable.
            else:
                slots[name] = value

    def warn_if_put_back(self, caller: str, model: nn.Module) -> None:
        """Buffers that no `state_dict` holds are caches, which training does not need."""
        moved = [module for module, name in self._changed() if name in saved_buffers(module)]
        moved += filter(_tracks_statistics, self.owners)
        if not moved:
            return
        _warned.add(model)
        names = {module: name for name, module in model.named_modules()}
        label = module_label(names.get(moved[0], "loss_fn"), moved[0])
        warnings.warn(
            f"{caller} put back the buffers of {label}, so running statistics never move and "
            "eval() will be wrong. In a training loop, pass advance_buffers=True.",
            stacklevel=user_stacklevel(),
        )


def watched_buffers(
    model: nn.Module, modules: Iterable[nn.Module], advance_rng: bool, advance_buffers: bool
) -> Buffers:
    """Only a training loop needs them looked at, and it is warned only once."""
    wanted = advance_buffers or (advance_rng and model not in _warned)
    return Buffers(modules if wanted else ())


def _tracks_statistics(module: nn.Module) -> bool:
    """Per sample, InstanceNorm runs without its statistics, so they are not seen to move."""
    return module.training and vars(module).get("track_running_stats") is True


def _same_kind(a: Tensor | None, b: Tensor) -> bool:
    return a is not None and (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device)


def _same(a: Tensor | None, b: Tensor) -> bool:
    if a is None or not _same_kind(a, b):
        return False
    a, b = a.to_dense(), b.to_dense()
    return torch.equal(a, b) or bool(((a == b) | (a.isnan() & b.isnan())).all())
