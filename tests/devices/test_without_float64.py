"""As on Apple's MPS. The shadows are then on the CPU, and nothing is less sensitive."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import funcgrad
from tests.devices.models import (
    codes,
    convolutional,
    encoder,
    failing,
    flipped,
    mlp,
    redrawn,
    scaling,
)
from tests.routes import accumulated, batch_norm, full, mean_loss, through, wrong_backward

pytestmark = pytest.mark.usefixtures("without_float64")


@pytest.mark.parametrize("build", [mlp, convolutional, lambda device: encoder(device, 0.0)])
def test_verdicts(device, build):
    model, batch = build(device)
    report = funcgrad.compare(model, full(), flipped(mean_loss), batch)
    assert (report.verdict, report.sensitivity < 1e-6) == ("rounding", True)
    name = list(dict(model.named_parameters()))[-1]
    report = funcgrad.compare(model, full(), scaling(flipped(mean_loss), name, 1 + 1e-5), batch)
    assert (report.verdict, failing(report)) == ("mismatch", [name])


@pytest.mark.parametrize(
    ("middle", "route", "code"),
    [
        (nn.Tanh, accumulated(divisor=1), "scale"),
        (nn.Tanh, accumulated(count=5), "weighting"),
        (nn.Dropout, redrawn(), "randomness"),
        (batch_norm, accumulated(), "sample_coupling"),
        (nn.Tanh, full(through(wrong_backward(1.1))), "backward"),
        (nn.Tanh, full(through(lambda hidden: hidden + 0.01)), "forward"),
        (nn.Tanh, full(through(lambda hidden: hidden.log())), "nonfinite_op"),
        (nn.Tanh, full(through(lambda hidden: hidden + 1e7 - 1e7)), "ill_conditioned"),
    ],
)
def test_causes(device, middle, route, code):
    model, batch = mlp(device, middle=middle)
    assert codes(funcgrad.compare(model, full(), route, batch))[:1] == [code]


def test_swamping(device):
    model = nn.Linear(2, 8, bias=False).to(device, torch.bfloat16)
    x = torch.cat([torch.full((1, 2), 256.0), torch.rand(24, 2) / 4 + 0.7]).to(device).bfloat16()

    def one_by_one(model, x):
        for sample in x:
            model(sample).sum().backward()

    report = funcgrad.compare(model, lambda m, x: m(x).sum().backward(), one_by_one, x)
    assert (report.verdict, codes(report)) == ("precision_loss", ["swamping"])


def test_underflow(device):
    model, batch = mlp(device)
    narrow = through(lambda hidden: hidden.half().float())
    tiny = [full(lambda m, b, loss=loss: loss(m, b) * 1e-7) for loss in (mean_loss, narrow)]
    report = funcgrad.compare(model, *tiny, batch)
    assert (report.verdict, codes(report)) == ("precision_loss", ["underflow"])


@pytest.mark.parametrize("reference", [None, F.silu])
def test_check_backward(device, reference):
    x = torch.randn(5, 3).to(device).requires_grad_()
    assert funcgrad.check_backward(lambda x: x * x.sigmoid(), [x], reference=reference).ok
    wrong = wrong_backward(1.0001)
    report = funcgrad.check_backward(lambda x: F.silu(wrong(x)), [x], reference=reference)
    assert report.verdict == "mismatch"


def test_check_drift(device):
    model, batch = mlp(device)
    options = {"optimizer": torch.optim.SGD, "checkpoints": 1, "controls": 1}
    assert funcgrad.check_drift(model, full(), accumulated(), [batch] * 3, **options).ok
    assert not funcgrad.check_drift(model, full(), accumulated(count=5), [batch] * 3, **options).ok


def test_saved_gradients(device, tmp_path):
    model, batch = mlp(device)
    funcgrad.save_gradients(model, full(), batch, tmp_path / "a.safetensors")
    assert (tmp_path / "a.float64.safetensors").exists()
