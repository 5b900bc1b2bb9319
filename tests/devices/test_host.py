"""What the host does beside the device: its threads, its waiting, and what stays on it."""

import inspect
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint

import funcgrad
from tests.devices.models import codes, flipped, mlp, placed, redrawn
from tests.oracle import backward_rows
from tests.routes import accumulated, full, mean_loss, through


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return f"test_host.py:{first + next(i for i, line in enumerate(lines) if text in line)}"


@pytest.mark.parametrize("recomputed", [False, True])
def test_a_nan_in_the_backward_pass_has_its_line(device, recomputed):
    def root(hidden):
        return (hidden * 0).sqrt()

    step = (lambda hidden: checkpoint(root, hidden, use_reentrant=True)) if recomputed else root
    model, batch = mlp(device)
    (cause,) = funcgrad.compare(model, full(), full(through(step)), batch).causes
    assert line_of(root, "sqrt") in cause.where


def test_a_kernel_in_the_worker_thread_has_the_line_that_waits(device):
    class Unseen(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            out = torch.zeros_like(grad)
            out.untyped_storage().copy_(grad.untyped_storage())
            return out

    def route(model, batch):
        through(Unseen.apply)(model, batch).backward()

    model, batch = mlp(device)
    report = funcgrad.compare(model, full(), route, batch)
    assert report.ok
    assert line_of(route, "backward()") in report.evidence


def test_a_backward_pass_that_relies_on_its_thread_is_wrong(device):
    local = threading.local()

    def route(model, batch):
        local.factor = 1.0
        hidden = model[:2](batch[0])
        hidden.register_hook(lambda grad: grad * getattr(local, "factor", 2.0))
        F.cross_entropy(model[2](hidden), batch[1]).backward()

    model, batch = mlp(device)
    assert funcgrad.compare(model, full(), route, batch).verdict == "mismatch"


def test_a_table_that_was_rounded_beforehand(device):
    model, batch = mlp(device)
    steps = torch.arange(10.0).to(device)
    table = steps.cos()
    cached, computed = (full(through(f)) for f in (lambda h: h * table, lambda h: h * steps.cos()))
    assert funcgrad.compare(model, computed, cached, batch).ok
    assert funcgrad.compare(
        model, computed, full(through(lambda h: h * table * 1.001)), batch
    ).causes


def test_the_host_waits_no_more_often_for_more_parameters(device, simulated):
    def waits(depth):
        layers = [
            m for _ in range(depth) for m in (nn.Linear(40, 40), nn.BatchNorm1d(40), nn.Tanh())
        ]
        built = nn.Sequential(*layers), (torch.randn(12, 40), torch.randint(4, (12,)))
        model, batch = placed(device, built)
        model(batch[0])  # The running statistics are no longer round numbers.
        before = simulated.synchronisations.value
        assert funcgrad.compare(model, full(), flipped(mean_loss), batch).verdict == "rounding"
        return simulated.synchronisations.value - before

    waits(2)
    assert waits(6) == waits(2)


def test_the_devices_random_state_is_put_back(device):
    model, batch = mlp(device, middle=nn.Dropout)
    module = torch.get_device_module(device)
    before = module.get_rng_state()
    assert codes(funcgrad.compare(model, full(), redrawn(), batch)) == ["randomness"]
    assert torch.equal(module.get_rng_state(), before)


def test_checks_under_a_default_device(device):
    model, batch = mlp(device)
    with device:
        assert funcgrad.compare(model, full(), accumulated(), batch).ok
        assert codes(funcgrad.compare(model, full(), accumulated(count=5), batch)) == ["weighting"]


class Packing(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.LSTM(3, 4, batch_first=True)

    def forward(self, x, lengths):
        packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        return self.rnn(packed)[1][0].square().mean()


@pytest.mark.filterwarnings("ignore::funcgrad.FallbackWarning")
@pytest.mark.parametrize("default", [False, True])
def test_scan_leaves_the_lengths_on_the_host(device, default):
    model, x, lengths = Packing().to(device), torch.randn(4, 5, 3), torch.tensor([5, 2, 4, 3])
    losses = [lambda i=i: model(x[i : i + 1].to(device), lengths[i : i + 1]) for i in range(4)]
    rows = torch.cat([r.flatten(1) for r in backward_rows(model, losses).values()], 1)
    batches = [(x[:2], lengths[:2]), (x[2:], lengths[2:])]
    with device if default else torch.device("cpu"):
        found = funcgrad.scan(model, lambda m, batch: m(*batch), batches, progress=False)
    np.testing.assert_allclose(found.norms.cpu(), rows.norm(dim=1).cpu(), rtol=1e-3)
