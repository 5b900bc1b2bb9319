"""Runs ordinary `loss_fn(model, batch)` code as a function of the parameters."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from funcgrad.pytorch.private import pass_for, storage_key


class LossModule(nn.Module):
    """The whole loss as one module, so that what it reads from the model is inside the call too."""

    def __init__(self, model: nn.Module, loss_fn: Callable[[Any, Any], Any]) -> None:
        super().__init__()
        self.model = model
        self._loss_fn = (loss_fn,)  # A loss that is itself a module must not become a child.

    def forward(self, batch: Any) -> Any:
        return self._loss_fn[0](self.model, batch)


class StatelessLoss:
    def __init__(
        self, model: nn.Module, loss_fn: Callable[[Any, Any], Any], held: set[int]
    ) -> None:
        """Code may tell the parameters in `held` by identity, so they stay for a mode to swap."""
        self._held = held
        self._module = LossModule(model, loss_fn)
        # Each slot once: `functional_call` does not restore a slot that it is given under two
        # names.
        self._slots = {
            name: tensor
            for path, module in self._module.named_modules()
            for named in (module.named_parameters, module.named_buffers)
            for name, tensor in named(path, recurse=False, remove_duplicate=False)
        }

    def substitutes(self, inputs: Mapping[int, Tensor]) -> dict[int, Tensor]:
        """By id, what stands for each parameter and buffer. Call it inside the transform.

        A transform refuses writes to tensors made outside it, so buffers are cloned here. Those
        that share memory are not, since their clones would no longer do so.
        """
        table, tensors = dict(inputs), {id(t): t for t in self._slots.values()}
        buffers = [t for t in tensors.values() if not isinstance(t, nn.Parameter)]
        sharing = Counter(storage_key(t) for t in buffers if t.layout == torch.strided)
        for key, tensor in tensors.items():
            if isinstance(tensor, nn.Parameter):
                pass_for(table.setdefault(key, tensor.detach()), tensor)
            elif tensor.layout == torch.strided and sharing[storage_key(tensor)] == 1:
                table[key] = tensor.detach().clone()
        return table

    def __call__(self, substitutes: Mapping[int, Tensor], batch: Any) -> Any:
        state = {
            name: substitutes[id(tensor)]
            for name, tensor in self._slots.items()
            if id(tensor) in substitutes
            and not (isinstance(tensor, nn.Parameter) and id(tensor) in self._held)
        }
        return functional_call(self._module, state, (batch,), tie_weights=False)
