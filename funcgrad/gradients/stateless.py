"""Runs ordinary `loss_fn(model, batch)` code as a function of the parameters."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from funcgrad.pytorch.modules import slots_of
from funcgrad.pytorch.tensors import pass_for, storage_key


class LossModule(nn.Module):
    """The whole loss as one module, so that what it reads from the model is inside the call too."""

    def __init__(self, model: nn.Module, loss_fn: Callable[[Any, Any], Any]) -> None:
        super().__init__()
        self.model = model
        self._loss_fn = (loss_fn,)  # A loss that is itself a module must not become a child.

    def forward(self, batch: Any) -> Any:
        return self._loss_fn[0](self.model, batch)


class Slots:
    """Where some modules keep their parameters and buffers."""

    def __init__(self, modules: Iterable[nn.Module], held: Container[int] = ()) -> None:
        """Code may tell the parameters in `held` by identity, so they stay for a mode to swap."""
        every = [
            (table, name, tensor)
            for module in modules
            for table in slots_of(module)
            for name, tensor in table.items()
            if tensor is not None
        ]
        self.tensors: dict[int, Tensor] = {id(tensor): tensor for _, _, tensor in every}
        self._slots = [
            (table, name, tensor)
            for table, name, tensor in every
            if not (id(tensor) in held and isinstance(tensor, nn.Parameter))
        ]

    def substitutes(self, inputs: Mapping[int, Tensor]) -> dict[int, Tensor]:
        """By id, what stands for each parameter and buffer. Call it inside the transform."""
        table = dict(inputs)
        for key, tensor in self.tensors.items():
            if isinstance(tensor, nn.Parameter):
                if key not in table:
                    table[key] = tensor.detach()
                pass_for(table[key], tensor)
        return table | self.buffer_copies()

    def buffer_copies(self) -> dict[int, Tensor]:
        """By id. Buffers that share memory get none, since their copies would no longer do so."""
        others = (t for t in self.tensors.values() if not isinstance(t, nn.Parameter))
        buffers = [tensor for tensor in others if tensor.layout == torch.strided]
        if not buffers:
            return {}
        sharing = Counter(map(storage_key, buffers))
        return {id(b): b.detach().clone() for b in buffers if sharing[storage_key(b)] == 1}

    @contextmanager
    def filled(self, substitutes: Mapping[int, Tensor]) -> Iterator[None]:
        """What `torch.func.functional_call` does, for a whole block: a backward pass too."""
        try:
            for table, name, tensor in self._slots:
                table[name] = substitutes.get(id(tensor), tensor)
            yield
        finally:
            for table, name, tensor in self._slots:
                table[name] = tensor
