"""Ops that take functions or other ops as arguments."""

import pytest
import torch
from torch import nn
from torch.nn.attention.flex_attention import flex_attention

import funcgrad
from tests.routes import full


@torch.library.custom_op("higher_order_test::halve_", mutates_args=("x",))
def halve_(x: torch.Tensor) -> None:
    x.mul_(0.5)


def mutating(model, x):
    halve_(x := x.clone())
    return model(x).sin().sum()


def branching(model, x):
    return torch.cond(x.sum() > 0, lambda h: h.sin(), lambda h: h.cos(), (model(x),)).sum()


def attending(model, x):
    x = x[None, None]
    return model(flex_attention(x, x, x, lambda score, b, h, i, j: score + (i - j) / 8)).sin().sum()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("loss", [branching, attending])
def test_the_replay_follows_them(loss):
    model, x = nn.Linear(16, 4), torch.randn(4, 16)
    assert funcgrad.compare(model, full(loss), full(loss), x).sensitivity < 1e-6
    assert not funcgrad.compare(model, full(loss), full(lambda m, x: 1.0001 * loss(m, x)), x)


def test_a_compiled_op_that_writes_to_its_input():
    assert funcgrad.check_compile(nn.Linear(4, 2), mutating, torch.randn(3, 4), backend="aot_eager")
