"""Lets ordinary model code run under `vmap` over samples, and taps its weights on the way."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from funcgrad.gradients.rewrites import REWRITES
from funcgrad.gradients.samples.taps import Taps
from funcgrad.gradients.stateless_mode import StatelessMode, unsupported
from funcgrad.pytorch.private import outside_transforms, physical, see_through
from funcgrad.pytorch.source import calling_package
from funcgrad.state.reach import Reach

# One activation above this share of the budget foretells that the chunk will not fit.
_LARGE = 1 / 16
_RECURRENT = {
    *(torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu),
    *(torch.lstm_cell, torch.gru_cell, torch.rnn_tanh_cell, torch.rnn_relu_cell),
}
_DRAWS = {torch.rand, torch.rand_like, torch.randint, torch.bernoulli, Tensor.uniform_}
_multi_head_attention = see_through(F.multi_head_attention_forward)


class Branched(BaseException):
    """The samples of a chunk take different branches; `taken[i]` is sample i's."""

    def __init__(self, taken: list[bool], where: BaseException) -> None:
        self.taken, self.where = taken, where


class OverBudget(BaseException):
    """The chunk needs more memory than it was given, or is likely to."""


class SampleMode(StatelessMode):
    def __init__(
        self,
        substitutes: Mapping[int, Tensor],
        found: Reach,
        taps: Taps,
        zero: Tensor,
        budget: float,
    ) -> None:
        """`zero` is a batched scalar, and `budget` the bytes that one sample may take."""
        super().__init__(substitutes, found)
        self._taps, self._zero, self._budget = taps, zero, budget
        self._drew = False
        self.bytes = self.largest = 0
        """For one sample: of all activations so far, and of the largest."""

    def call(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if func is F.multi_head_attention_forward:
            with self:
                return _multi_head_attention(*args, **kwargs)
        if func is Tensor.__bool__ and calling_package() == "transformers":
            return self._branch(args[0])
        if func is Tensor.register_hook and self._taps.is_weight(args[0]):
            raise unsupported("the forward pass puts a hook on a weight")
        if func in REWRITES:
            func = REWRITES[func]
        elif func in _DRAWS:
            self._drew = True
        elif func in _RECURRENT:
            args = self._with_batched_state(args)
        result = self._taps.handle(func, args, kwargs)
        if result is None:
            result = func(*args, **kwargs)
        self._count(result[0] if type(result) is tuple and result else result)
        return result

    def _count(self, result: Any) -> None:
        if isinstance(result, Tensor) and result.requires_grad:
            size = result.numel() * result.element_size()
            self.bytes += size
            if size > self.largest and physical(result)[1]:
                self.largest = size
            if max(self.bytes, self.largest / _LARGE) > self._budget:
                raise OverBudget

    def _with_batched_state(self, args: Sequence[Any]) -> list[Any]:
        """The kernels add to the state in place, which `vmap` refuses while it is shared."""
        data, state, *rest = args
        if isinstance(state, Tensor) and not state.is_floating_point():
            raise unsupported("a packed sequence has another shape for each sample")
        zero = self._zero.to(data.device)
        state = state + zero if isinstance(state, Tensor) else [part + zero for part in state]
        return [data, state, *rest]

    def _branch(self, condition: Tensor) -> bool:
        """Hugging Face models skip a mask that hides nothing. Samples that agree stay together.

        Branches elsewhere are left to fail: they seldom divide a batch into only a few groups.
        """
        plain, hidden = physical(condition)
        if len(hidden) != 1 or condition.numel() != 1:
            return bool(condition)
        with outside_transforms():
            taken = plain.flatten().bool().tolist()
        if len(set(taken)) > 1:
            if self._drew:  # Sorting samples by a random branch, then drawing again, would bias it.
                raise unsupported("the samples branch on random numbers")
            raise Branched(taken, unsupported("the samples take too many different branches"))
        return bool(taken[0])
