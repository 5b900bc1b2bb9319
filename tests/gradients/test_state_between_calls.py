"""Running statistics and caches, which carry a model's state from one call to the next."""

import copy
import functools
import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import funcgrad
from tests.oracle import assert_rows, backward_rows, unchanged
from tests.zoo import Net

pytestmark = pytest.mark.filterwarnings("ignore::funcgrad.FallbackWarning")
both = pytest.mark.parametrize("function", [funcgrad.per_sample_grads, funcgrad.per_loss_grads])


def losses(model, x):
    return model(x).flatten(1).sin().sum(1)


class Average(nn.Module):
    """It replaces its buffer where BatchNorm writes to it."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(()))

    def forward(self, x):
        self.mean = 0.9 * self.mean + 0.1 * x.detach().mean()
        return x


STATEFUL = {
    "batch norm": lambda: nn.BatchNorm1d(3),
    "instance norm": lambda: nn.InstanceNorm1d(3, track_running_stats=True),
    "spectral norm": lambda: parametrizations.spectral_norm(nn.Linear(6, 6)),
    "average": Average,
}
stateful = pytest.mark.parametrize(
    ("function", "name"),
    [(funcgrad.per_loss_grads, name) for name in STATEFUL]
    + [(funcgrad.per_sample_grads, name) for name in STATEFUL if name != "batch norm"],
)


def build(name):
    return nn.Sequential(nn.Linear(6, 6), STATEFUL[name]()).double(), torch.randn(4, 3, 6).double()


@stateful
@pytest.mark.parametrize("engine", ["auto", "loop"])
def test_advance_buffers_does_what_a_forward_pass_does(function, name, engine):
    model, x = build(name)
    plain = copy.deepcopy(model)
    for step in range(3):
        expected = function(model, losses, x + step, engine="loop").dense()
        options = {"engine": engine, "advance_rng": True, "advance_buffers": True}
        assert_rows(function(model, losses, x + step, **options), expected)
        plain(x + step)
        torch.testing.assert_close(model.state_dict(), plain.state_dict())
    with unchanged(model), pytest.raises(ZeroDivisionError):
        function(model, lambda m, x: losses(m, x) * (1 / 0), x, advance_buffers=True)


@stateful
def test_a_training_loop_that_puts_statistics_back_is_warned_once(function, name):
    model, x = build(name)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function(model, losses, x)
        if name != "average":
            function(model.eval(), losses, x, advance_rng=True)
        assert caught == []
        for _ in range(2):
            function(model.train(), losses, x, advance_rng=True)
    assert [("advance_buffers=True" in str(w.message), w.filename) for w in caught] == [
        (True, __file__)
    ]


CACHED = {
    "weight": lambda m: m.a.weight.sum(0),
    "bias": lambda m: m.a.bias.exp(),
    "layer": lambda m: m.a(torch.ones(6).double()),
}


@both
@pytest.mark.parametrize("chunk_size", [None, 2])
@pytest.mark.parametrize("name", CACHED)
def test_a_cached_function_of_a_parameter(function, name, chunk_size):
    def model_with(part):
        torch.manual_seed(0)
        return Net(lambda m, x: m.a(x) * part(m), a=nn.Linear(6, 6)).double()

    cache = functools.cache if chunk_size else functools.lru_cache(4)
    model, plain = model_with(cache(CACHED[name])), model_with(CACHED[name])
    x = torch.randn(4, 6).double()
    expected = backward_rows(plain, [lambda s=s: losses(plain, s[None])[0] for s in x])
    for _ in range(2):
        assert_rows(function(model, losses, x, chunk_size=chunk_size), expected)
    losses(model, x).sum().backward()
    torch.testing.assert_close(model.a.weight.grad, expected["a.weight"].sum(0))


@both
@pytest.mark.parametrize("name", ["weight", "bias"])
def test_a_cache_that_cannot_be_emptied_is_refused(function, name):
    kept = None

    def forward(m, x):
        nonlocal kept
        if kept is None:
            kept = CACHED[name](m)
        return m.a(x) * kept

    model, x = Net(forward, a=nn.Linear(6, 6)), torch.randn(4, 6)
    function(model, losses, x)
    with pytest.raises(ValueError, match="an earlier run computed from the parameters"):
        function(model, losses, x)
