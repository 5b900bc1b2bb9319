import copy
import io
import math

import pytest
import torch
from torch import nn

from funcgrad import Accumulator, reduce_sum
from funcgrad.summation.reduce import METHODS
from tests.summation.reference import assert_same_bits, exact_sum, spread

every_method = pytest.mark.parametrize("method", METHODS)


def vectors(count=1, dtype=torch.float32, length=20):
    return nn.ParameterList(torch.zeros(length, dtype=dtype) for _ in range(count))


def feed(accumulator, model, rows):
    for row in rows:
        for parameter in model:
            parameter.grad = row.clone()
        accumulator.add()


@every_method
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64], ids=str)
def test_each_round_gives_the_named_sum_of_its_own_gradients(method, dtype):
    model = vectors(dtype=dtype)
    accumulator = Accumulator(model, method=method)
    for seed in range(2):
        rows = spread(11, 20, dtype, seed) * (1 + 2j if dtype.is_complex else 1)
        feed(accumulator, model, rows)
        assert model[0].grad is None
        accumulator.finish()
        assert_same_bits(model[0].grad, reduce_sum(rows, method=method))


@every_method
def test_512_bfloat16_gradients_are_rounded_only_at_the_end(method):
    rows = spread(512, 20, torch.bfloat16).abs()
    model = vectors(dtype=torch.bfloat16)
    accumulator = Accumulator(model, method=method)
    feed(accumulator, model, rows)
    accumulator.finish()
    true = exact_sum(rows, torch.float64)
    bound = (2.0**-8 + 512 * 2.0**-24) * true
    assert ((model[0].grad - true).abs() <= bound).all()
    assert ((reduce_sum(rows, method="naive") - true).abs() > bound).all()


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.sparse = nn.Embedding(9, 4, sparse=True)
        self.tied = nn.Embedding(9, 4, sparse=True)
        self.head = nn.Linear(4, 9)
        self.head.weight = self.tied.weight
        self.head.bias.requires_grad_(False)
        self.conv = nn.Conv2d(2, 2, 2).to(memory_format=torch.channels_last)
        self.unused = nn.Linear(1, 1)

    def forward(self, tokens):
        hidden = self.sparse(tokens) + self.tied(tokens)
        if tokens[0] % 2:
            hidden = self.head(hidden)
        return hidden.sum() + self.conv(hidden[:, :4].reshape(1, 2, 2, 2)).sum()


@every_method
def test_awkward_parameters_get_what_autograd_gives_them(method):
    model = Awkward()
    with torch.no_grad():
        for parameter in model.parameters():
            # Small integers, so that every order of summation is exact.
            parameter.copy_(torch.arange(parameter.numel()).view(parameter.shape) % 5)
    plain = copy.deepcopy(model)
    accumulator = Accumulator(model, method=method)
    for tokens in torch.tensor([[0, 0], [1, 4], [4, 7]]):
        plain(tokens).backward()
        model(tokens).backward()
        accumulator.add()
    accumulator.finish()
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        if theirs.grad is None:
            assert ours.grad is None
        else:
            expected = theirs.grad.coalesce() if theirs.grad.is_sparse else theirs.grad
            torch.testing.assert_close(ours.grad, expected, rtol=0, atol=0, check_stride=True)
    assert model.sparse.weight.grad.is_sparse


def test_lazy_and_later_unfrozen_parameters_are_followed():
    model = nn.LazyLinear(1)
    accumulator = Accumulator(model)
    for trains_bias in (False, True):
        model.bias.requires_grad = trains_bias
        model(torch.ones(2)).sum().backward()
        accumulator.add()
    accumulator.finish()
    assert (model.weight.grad.tolist(), model.bias.grad.tolist()) == ([[2, 2]], [1])


@every_method
def test_grad_scaler_skips_a_step_that_overflowed_and_takes_the_next(method):
    model = vectors(length=1)
    accumulator = Accumulator(model, method=method)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
    for factors, weight in (([1.0, math.inf, 1.0], 0.0), ([1.0, 2.0], -3.0)):
        for factor in factors:
            scaler.scale(model[0].sum() * factor).backward()
            accumulator.add()
        accumulator.finish()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        assert (model[0].item(), scaler.get_scale()) == (weight, 2.0)


@every_method
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64], ids=str)
def test_a_saved_state_resumes_with_the_same_bits(method, dtype):
    rows = spread(12, 20, dtype)
    rows[2, 0] = math.inf
    model, resumed_model = vectors(dtype=dtype), vectors(dtype=dtype)
    accumulator = Accumulator(model, method=method)
    feed(accumulator, model, rows[:7])
    state = accumulator.state_dict()
    feed(accumulator, model, rows[7:])
    accumulator.finish()

    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    resumed = Accumulator(resumed_model, method=method)
    resumed.load_state_dict(torch.load(file, weights_only=True))
    feed(resumed, resumed_model, rows[7:])
    resumed.finish()
    assert_same_bits(resumed_model[0].grad, model[0].grad)


def test_a_state_that_does_not_fit_is_refused_and_changes_nothing():
    def state_of(model, method="exact"):
        accumulator = Accumulator(model, method=method)
        feed(accumulator, model, [torch.ones_like(model[0])])
        return accumulator.state_dict()

    cast = state_of(vectors())
    cast["sums"]["0"]["planes"] = {-1: torch.ones(20)}
    model = vectors()
    accumulator = Accumulator(model, method="exact")
    feed(accumulator, model, torch.full((1, 20), 5.0))
    for state, message in (
        (model.state_dict(), "format None"),
        (state_of(vectors()) | {"format": 2}, "format 2"),
        (state_of(vectors(), "kahan"), "method='kahan'"),
        (state_of(vectors(2)), "'1'.*no such parameter"),
        (state_of(vectors(length=3)), r"shape \(3,\)"),
        (state_of(vectors(dtype=torch.float64)), "float64"),
        (cast, "did not write"),
    ):
        with pytest.raises(ValueError, match=message):
            accumulator.load_state_dict(state)
    accumulator.finish()
    assert (model[0].grad == 5).all()


class FailAt(torch.overrides.TorchFunctionMode):
    """Interrupts the n-th tensor operation, as Ctrl-C or a full memory would."""

    def __init__(self, countdown):
        super().__init__()
        self.countdown = countdown

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ not in ("__get__", "__set__"):
            self.countdown -= 1
            if self.countdown == -1:
                raise KeyboardInterrupt
        return func(*args, **(kwargs or {}))


@every_method
@pytest.mark.parametrize("call", ["add", "finish"])
def test_a_call_interrupted_at_any_operation_can_be_repeated(method, call):
    rows = spread(4, 20, torch.float32)
    expected = reduce_sum(rows, method=method)
    for countdown in range(1000):
        model = vectors(2)
        accumulator = Accumulator(model, method=method)
        feed(accumulator, model, rows[:3] if call == "add" else rows)
        if call == "add":
            model[0].grad, model[1].grad = rows[3].clone(), rows[3].clone()
        try:
            with FailAt(countdown):
                getattr(accumulator, call)()
        except KeyboardInterrupt:
            accumulator.add()
            accumulator.finish()
        else:
            break
        assert all(torch.equal(parameter.grad, expected) for parameter in model)
    assert 0 < countdown < 999


def test_finish_refuses_to_overwrite_a_gradient_that_was_not_added():
    model = vectors()
    accumulator = Accumulator(model)
    feed(accumulator, model, torch.ones(1, 20))
    model[0].sum().backward()
    with pytest.raises(RuntimeError, match="'0' has a gradient that was not added"):
        accumulator.finish()
    accumulator.add()
    accumulator.finish()
    assert (model[0].grad == 2).all()
    model.zero_grad(set_to_none=False)
    accumulator.finish()
    assert not model[0].grad.any()


def test_finish_refuses_a_parameter_that_changed():
    model = vectors()
    accumulator = Accumulator(model)
    feed(accumulator, model, torch.ones(1, 20))
    model.double()
    with pytest.raises(RuntimeError, match=r"float32.*now has.*float64"):
        accumulator.finish()
    model.float()
    accumulator.finish()
    assert (model[0].grad == 1).all()


@pytest.mark.parametrize(
    ("model", "options", "error", "message"),
    [
        ([torch.ones(1)], {}, TypeError, "model is a list"),
        (nn.ReLU(), {}, ValueError, "no trainable parameter"),
        (vectors(), {"method": "fast"}, ValueError, "method is 'fast'"),
        (vectors(), {"timeout": 0}, ValueError, "timeout is 0"),
        (vectors(), {"process_group": "gloo"}, RuntimeError, "torchrun"),
    ],
)
def test_bad_arguments_are_refused(model, options, error, message):
    with pytest.raises(error, match=message):
        Accumulator(model, **options)
