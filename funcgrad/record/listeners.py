"""Tells several listeners of the passes and updates that one recorder hears of."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from torch import Tensor, nn
from torch.optim import Optimizer

from funcgrad.pytorch.autograd import Root
from funcgrad.record.listener import Listener


class Listeners(Listener):
    def __init__(self, *listeners: Listener) -> None:
        self._listeners = listeners

    def module_called(self, module: nn.Module, arguments: object) -> None:
        for listener in self._listeners:
            listener.module_called(module, arguments)

    def backward_begins(self, roots: Sequence[Root], accumulates: bool) -> None:
        for listener in self._listeners:
            listener.backward_begins(roots, accumulates)

    def gradients_handed(
        self, weights: Mapping[str, Tensor], optimizer: Optimizer | None, scale: float, call: int
    ) -> None:
        for listener in self._listeners:
            listener.gradients_handed(weights, optimizer, scale, call)

    def weights_updated(self, weights: Mapping[str, Tensor], optimizer: Optimizer | None) -> None:
        for listener in self._listeners:
            listener.weights_updated(weights, optimizer)
