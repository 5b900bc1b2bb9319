"""Triton kernels in its interpreter, which needs no GPU."""

import importlib
import os
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import funcgrad
from tests.routes import classifier, full

pytestmark = pytest.mark.slow
KERNELS = ["norm", "loss"]


@pytest.fixture
def kernels():
    if os.getenv("TRITON_INTERPRET") != "1":
        pytest.skip("beside a GPU, set TRITON_INTERPRET=1 for these tests")
    pytest.importorskip("triton", reason="needs Triton: pip install --no-deps triton")
    return importlib.import_module("tests.compiled.triton_kernels")


def plain_norm(x, weight):
    return F.rms_norm(x, x.shape[1:], weight, 1e-6)


def plain_loss(scores, labels):
    return F.cross_entropy(scores.float(), labels)


def route(norm=plain_norm, loss=plain_loss):
    return full(lambda m, batch: loss(m[2](norm(m[0](batch[0]), m[1].weight)), batch[1]))


def compared(kernels, which, seed, dtype, factor=1.0):
    torch.manual_seed(seed)
    model, batch = classifier(partial(nn.RMSNorm, 10), dtype, n=4)
    nn.init.normal_(model[1].weight, 1.0, 0.3)
    function = kernels.RMSNorm if which == "norm" else kernels.CrossEntropy
    fused = route(**{which: lambda a, b: function.apply(a, b, factor)})
    return funcgrad.compare(model, route(), fused, batch)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("which", KERNELS)
def test_a_right_kernel_passes_on_every_seed(kernels, which, dtype):
    assert [seed for seed in range(50) if not compared(kernels, which, seed, dtype).ok] == []


@pytest.mark.parametrize("which", KERNELS)
def test_a_small_error_in_backward_is_caught(kernels, which):
    for seed in range(3):
        report = compared(kernels, which, seed, torch.float32, 1.001)
        assert report.verdict == "mismatch"
        assert report.causes[0].code in ("backward", "scale")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("which", KERNELS)
def test_the_sensitivity_is_kept(kernels, which, dtype):
    for seed in range(3):
        promised = compared(kernels, which, seed, dtype).sensitivity
        assert promised < (1e-4 if dtype == torch.float32 else 0.3)
        assert compared(kernels, which, seed, dtype, 1 + 2 * promised).verdict == "mismatch"


@pytest.mark.parametrize("reference", [None, plain_norm])
def test_check_backward(kernels, reference):
    inputs = torch.randn(1, 10, requires_grad=True), torch.randn(10, requires_grad=True)
    assert funcgrad.check_backward(kernels.RMSNorm, inputs, reference=reference).ok
    wrong = funcgrad.check_backward(
        lambda *tensors: kernels.RMSNorm.apply(*tensors, 1.01), inputs, reference=reference
    )
    assert wrong.verdict == "mismatch"
