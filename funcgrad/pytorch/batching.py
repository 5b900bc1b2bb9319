"""The private names behind per-sample gradients: batched tensors, and the stack of transforms.

`gradients/` calls these for every layer of every step, so each name is looked up only once.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

from torch import Tensor

from funcgrad.pytorch.registry import TorchName


def _functorch(name: str) -> TorchName:
    return TorchName(f"torch._C._functorch.{name}", needed_for="vectorized gradients")


_IS_DEAD = _functorch("is_dead_tensor_wrapper")


def outlived_its_transform(tensor: Tensor) -> bool:
    """Whether `tensor` was made under a `torch.func` gradient transform that has ended."""
    return _is_dead()(tensor)


@cache
def _is_dead() -> Callable[[Tensor], bool]:
    function: Callable[[Tensor], bool] = _IS_DEAD.value
    return function
