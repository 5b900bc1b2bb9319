"""Compilers with a planted fault."""

from contextlib import contextmanager
from unittest import mock

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.debugging import boxed_nop


def decomposing(table):
    return aot_autograd(fw_compiler=boxed_nop, decompositions=table)


def silu_slope(factor):
    return lambda grad, x: grad * x.sigmoid() * (1 + x * (1 - x.sigmoid())) * factor


def silu_backward(factor):
    return decomposing({torch.ops.aten.silu_backward.default: silu_slope(factor)})


@contextmanager
def in_inductor(decompositions):
    from torch._inductor import decomposition

    decomposition.fast_random_decomps.cache_clear()
    try:
        with mock.patch.dict(decomposition.decompositions, decompositions):
            yield
    finally:
        decomposition.fast_random_decomps.cache_clear()


def under_autocast(loss):
    def narrow(model, batch):
        with torch.autocast("cpu", torch.bfloat16):
            return loss(model, batch)

    return narrow


def codes(report):
    return [cause.code for cause in report.causes]


def text_of(report):
    return " ".join(f"{cause.message} {cause.where} {cause.remedy}" for cause in report.causes)
