"""A checkpoint is blamed exactly if its gradient is not the one without it."""

import random
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from funcgrad.checks import backward
from funcgrad.checks.checkpoints import Recomputed, Recomputing
from funcgrad.checks.outcome import Outcome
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
        return x + F.dropout(hidden.tanh(), 0.1)

    def forward(self, x):
        x, self.factor = self.first(x), 1.0
        for layer in self.layers:
            if self.case == "loop variable":
                x = self.run(lambda x: self.block(layer, x), x)  # noqa: B023
            else:
                x = self.run(self.block, layer, x, preserve_rng_state=self.case != "masks")
        self.factor = {"attribute": 2.0, "slight": 1.01}.get(self.case, 1.0)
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
    calls = ranks[0].all(Recomputed)
    return Outcome(first_of_each(call.finding for call in calls if call.finding), len(calls))


CHECK = replace(backward.CHECK, measurement=Recomputing, rule=rule)
MATRIX_PRODUCTS = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
KINDS = {
    "reentrant": partial(checkpointed, use_reentrant=True),
    "non-reentrant": partial(checkpointed, use_reentrant=False),
}


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("case", "status", "is_redrawn"),
    [
        ("", "passed", None),
        ("a draw without effect", "passed", None),
        ("nested", "passed", None),
        ("masks", "failed", True),
        ("python", "failed", True),
        ("own generator", "failed", False),
        ("loop variable", "failed", False),
        ("attribute", "failed", False),
        ("slight", "warning", False),
    ],
)
def test_the_verdict_is_that_of_the_gradients(kind, case, status, is_redrawn):
    plain, unobserved, observed = [], [], []
    train(case, plainly, plain)
    train(case, KINDS[kind], unobserved)
    assert torch.equal(plain[0], unobserved[0]) == (status == "passed")
    outcome = outcome_of(CHECK, train, case, KINDS[kind], observed)
    assert outcome.status == status
    assert [finding.is_redrawn for finding in outcome.findings] in ([is_redrawn], [])
    assert all(map(torch.equal, observed, unobserved))


@pytest.mark.parametrize(("case", "status"), [("", "passed"), ("masks", "failed")])
def test_a_selective_checkpoint_under_autocast(case, status):
    run = partial(checkpointed, use_reentrant=False, context_fn=MATRIX_PRODUCTS)
    assert outcome_of(CHECK, train, case, run, dtype=torch.bfloat16).status == status


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("kind", KINDS)
def test_in_an_audit(kind):
    report = audit(train, "loop variable", KINDS[kind], allow=["sample_coupling"])
    assert codes(report) == ["backward"], report
    assert line_of(checkpointed, "return") in report.causes[0].where
