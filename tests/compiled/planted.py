"""Compilers with a planted fault."""

from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.debugging import boxed_nop

from tests.oracle import OLD_TORCH


def decomposing(table):
    backend = aot_autograd(fw_compiler=boxed_nop, decompositions=table)

    def planted(graph, inputs):
        with ExitStack() as stack:
            for op in table if OLD_TORCH else ():  # There, composite kernels come before the table.
                stack.callback(op._dispatch_cache.clear)
                key = torch._C.DispatchKey.CompositeImplicitAutograd
                if op.has_kernel_for_dispatch_key(key):
                    stack.enter_context(mock.patch.dict(op.py_kernels, {key: table[op]}))
                op._dispatch_cache.clear()
            return backend(graph, inputs)

    return planted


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
