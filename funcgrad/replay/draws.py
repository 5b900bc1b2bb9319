"""PyTorch's random ops."""

from __future__ import annotations

import zlib
from typing import Any

import torch
from torch import Tensor

from funcgrad.replay.mode import Op, tensors_of
from funcgrad.state.randomness import RandomState, state_bytes

DRAWS = {
    *("rand", "rand_like", "randn", "randn_like", "randint", "randint_like", "randperm"),
    *("random_", "uniform_", "normal", "normal_", "bernoulli", "bernoulli_", "native_dropout"),
    *("exponential_", "cauchy_", "log_normal_", "geometric_", "multinomial", "poisson"),
    *("binomial", "_standard_gamma", "_sample_dirichlet"),
}
"""The ops that return their random numbers. Fused kernels keep theirs inside."""


def is_random(op: Op) -> bool:
    """Fused attention and RNNs are tagged as random even when their dropout is off."""
    if torch.Tag.nondeterministic_seeded not in op.func.tags:
        return False
    if "attention" in op.name or "rnn" in op.name:
        return bool(op.get("dropout_p") or (op.get("dropout") and op.get("train")))
    return True


def is_draw(op: Op) -> bool:
    """A fused kernel's backward op only uses the numbers of its forward op again."""
    return op.name in DRAWS or (is_random(op) and "backward" not in op.name)


def drawn(op: Op, result: Any) -> Tensor:
    """The random part of an op's result. For a fused kernel, what decides that: size and state."""
    if op.name not in DRAWS:
        states = (generator.get_state() for generator in RandomState().torch_generators())
        marks = [tensors_of(result)[0].numel(), zlib.crc32(b"".join(map(state_bytes, states)))]
        return torch.tensor(marks, device="cpu")
    draw: Tensor = result[1] if op.name == "native_dropout" else result
    return draw


def is_shuffle(op: Op) -> bool:
    """Whether the op only orders data: a permutation, or the seed that a DataLoader takes."""
    if op.name == "random_":
        return not op.args[0].ndim and op.args[0].dtype == torch.long
    return op.name == "randperm"


def is_dropout(op: Op) -> bool:
    return any(word in op.name for word in ("dropout", "bernoulli_", "attention", "rnn"))


def stand_in(op: Op, draw: Tensor) -> Any:
    """Fixed numbers in the place of a draw, the same for every sample.

    One constant would mask all tokens or none, and give noise no spread. So the numbers vary along
    the last of several dimensions, which is seldom the samples'.
    """
    length = draw.size(-1) if draw.ndim > 1 else 1
    if op.name == "bernoulli_" or (op.name == "bernoulli" and length == 1):
        return op.get("p", 0.5 if op.name == "bernoulli_" else op.args[0])  # No dropout.
    if not draw.is_floating_point() and op.name != "bernoulli":
        return op.get("low", 0)
    # Steps of the golden ratio spread evenly from the start. Few digits are exact in any dtype.
    steps = torch.arange(length, dtype=torch.float32, device=draw.device)
    shares = (((0.75 + 0.382 * steps) % 1 * 32).floor() / 32).clamp(min=1 / 32).squeeze()
    if op.name == "bernoulli":
        return (shares < op.get("p", op.args[0])).to(draw.dtype)
    if op.name.startswith("normal") or "randn" in op.name:
        return op.get("mean", 0.0) + op.get("std", 1.0) * (shares - 0.5) * 4
    low = op.get("from", 0.0)
    return low + shares * (op.get("to", 1.0) - low)
