"""Runs ordinary `loss_fn(model, batch)` code as a function of the parameters."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.func import functional_call


class LossModule(nn.Module):
    """The whole loss as one module, so that what it reads from the model is inside the call too."""

    def __init__(self, model: nn.Module, loss_fn: Callable[[Any, Any], Any]) -> None:
        super().__init__()
        self.model = model
        self._loss_fn = (loss_fn,)  # A loss that is itself a module must not become a child.

    def forward(self, batch: Any) -> Any:
        return self._loss_fn[0](self.model, batch)


class StatelessLoss:
    def __init__(self, model: nn.Module, loss_fn: Callable[[Any, Any], Any]) -> None:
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

        A transform refuses writes to tensors made outside it, so buffers are cloned here.
        """
        table = dict(inputs)
        for tensor in self._slots.values():
            if id(tensor) not in table:
                is_parameter = isinstance(tensor, nn.Parameter)
                table[id(tensor)] = tensor.detach() if is_parameter else tensor.detach().clone()
        return table

    def __call__(self, substitutes: Mapping[int, Tensor], batch: Any) -> Any:
        state = {name: substitutes[id(tensor)] for name, tensor in self._slots.items()}
        return functional_call(self._module, state, (batch,), tie_weights=False)
