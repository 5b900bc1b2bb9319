"""PyTorch's random ops, most of which draw other numbers in another dtype."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from funcgrad.pytorch.private import op_name

RANDOM_OPS = {
    *("rand", "rand_like", "randn", "randn_like", "randint", "randint_like", "randperm"),
    *("random_", "uniform_", "normal", "normal_", "bernoulli", "bernoulli_", "native_dropout"),
    *("exponential_", "cauchy_", "log_normal_", "geometric_", "multinomial", "poisson"),
    *("binomial", "_standard_gamma", "_sample_dirichlet"),
}


def drawn(func: Any, result: Any) -> Tensor:
    """The random part of an op's result."""
    draw: Tensor = result[1] if op_name(func) == "native_dropout" else result
    return draw


def with_draw(func: Any, args: Any, result: Any, draw: Tensor) -> Any:
    """An op's result, had it drawn `draw`."""
    drawn(func, result).copy_(draw)
    if op_name(func) == "native_dropout" and args[1] < 1 and args[2] is not False:
        torch.mul(args[0], result[1], out=result[0]).div_(1 - args[1])
    return result


def is_shuffle(func: Any, draw: Tensor) -> bool:
    """Whether the op only orders data: a permutation, or the seed that a DataLoader takes."""
    name = op_name(func)
    return name == "randperm" or (name == "random_" and not draw.ndim and draw.dtype == torch.long)


def is_portable(func: Any, draw: Tensor) -> bool:
    """Whether the op draws the same numbers in every dtype: dropout on the CPU, and shuffling."""
    return (func is torch.ops.aten.bernoulli_.float and draw.is_cpu) or is_shuffle(func, draw)
