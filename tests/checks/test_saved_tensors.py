"""A checkpoint or a hook is blamed if the gradient is not the one without it."""

import random
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from funcgrad.checks import backward
from funcgrad.checks.outcome import Outcome
from funcgrad.checks.saved_tensors import ComparingSaved, GivenBack
from funcgrad.report.finding import first_of_each
from tests.auditing.loops import audit, codes, line_of
from tests.checks.recorded import outcome_of


class Net(nn.Module):
    def __init__(self, case, run):
        super().__init__()
        self.case, self.run, self.factor = case, run, 1.0
        self.first, self.norm = nn.Linear(16, 16), nn.BatchNorm1d(16)
        self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(2))
        self.generator = torch.Generator().manual_seed(1)

    def block(self, layer, x):
        if self.case == "a draw without effect" and random.random() < 0:
            return x
        hidden = self.norm(layer(x) * self.factor) * self.factor
        if self.case == "python":
            hidden = hidden * random.uniform(0.2, 5)
        if self.case == "own generator":
            hidden = hidden + torch.randn(hidden.shape, generator=self.generator)
        if self.case == "nested":
            hidden = self.run(layer, hidden)
        if self.case == "only logged":
            (hidden * torch.randn(hidden.shape, generator=self.generator)).norm().item()
        if self.case == "noise at the end":
            return hidden * torch.randn(hidden.shape, generator=self.generator)
        if self.case == "rrelu":
            hidden = F.rrelu(hidden, training=True)
        return (x + F.dropout(hidden.tanh(), 0.1))[self.order]

    def forward(self, x):
        x, self.factor, self.order = self.first(x), 1.0, torch.arange(len(x))
        for layer in self.layers:
            if self.case == "loop variable":
                x = self.run(lambda x: self.block(layer, x), x)  # noqa: B023
            else:
                x = self.run(self.block, layer, x, preserve_rng_state=self.case != "masks")
        self.factor = {"attribute": 2.0, "slight": 1.01}.get(self.case, 1.0)
        self.order = self.order.flip(0) if self.case == "indices" else self.order
        return x


def plainly(function, *args, **_):
    return function(*args)


def checkpointed(function, *args, **options):
    return checkpoint(function, *args, **options)


def train(case, run, gradients=None, dtype=None):
    torch.manual_seed(0)
    random.seed(0)
    model = Net(case, run)
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(3):
        with torch.autocast("cpu", dtype, enabled=bool(dtype)):
            loss = F.mse_loss(model(torch.randn(32, 16)), torch.randn(32, 16))
        loss.backward()
        if gradients is not None:
            gradients.append(model.first.weight.grad.clone())
        optimizer.step()
        optimizer.zero_grad()


def rule(ranks):
    calls = ranks[0].all(GivenBack)
    return Outcome(first_of_each(call.finding for call in calls if call.finding), len(calls))


CHECK = replace(backward.CHECK, measurement=ComparingSaved, rule=rule)
MATRIX_PRODUCTS = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
KINDS = {
    "reentrant": partial(checkpointed, use_reentrant=True),
    "non-reentrant": partial(checkpointed, use_reentrant=False),
}


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("case", "status"),
    [
        ("", "passed"),
        ("a draw without effect", "passed"),
        ("nested", "passed"),
        ("only logged", "passed"),
        ("rrelu", "passed"),
        ("noise at the end", "failed"),
        ("indices", "failed"),
        ("masks", "failed"),
        ("python", "failed"),
        ("own generator", "failed"),
        ("loop variable", "failed"),
        ("attribute", "failed"),
        ("slight", "warning"),
    ],
)
def test_the_verdict_is_that_of_the_gradients(kind, case, status):
    plain, unobserved, observed = [], [], []
    train(case, plainly, plain)
    train(case, KINDS[kind], unobserved)
    assert torch.equal(plain[0], unobserved[0]) == (status == "passed")
    outcome = outcome_of(CHECK, train, case, KINDS[kind], observed)
    assert outcome.status == status
    assert all(map(torch.equal, observed, unobserved))


@pytest.mark.parametrize(("case", "status"), [("", "passed"), ("masks", "failed")])
def test_a_selective_checkpoint_under_autocast(case, status):
    run = partial(checkpointed, use_reentrant=False, context_fn=MATRIX_PRODUCTS)
    assert outcome_of(CHECK, train, case, run, dtype=torch.bfloat16).status == status


def hooked(pack, unpack):
    def run(function, *args, **_):
        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            return function(*args)

    return run


def test_hooks_that_offload_compress_or_overwrite():
    buffers = {}

    def into_one_buffer(tensor):
        return (
            buffers.setdefault((tensor.shape, tensor.dtype), tensor.clone()).copy_(tensor).detach()
        )

    def narrowed(tensor):
        return tensor.bfloat16(), tensor.dtype

    for run, status in [
        (hooked(torch.Tensor.detach, torch.Tensor.clone), "passed"),
        (hooked(narrowed, lambda pair: pair[0].to(pair[1])), "passed"),
        (hooked(into_one_buffer, lambda tensor: tensor), "warning"),
    ]:
        assert outcome_of(CHECK, train, "", run).status == status


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("kind", KINDS)
def test_in_an_audit(kind):
    report = audit(train, "loop variable", KINDS[kind], allow=["sample_coupling"])
    assert codes(report) == ["backward"], report
    assert line_of(checkpointed, "return") in report.causes[0].where
