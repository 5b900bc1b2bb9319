"""Seeded property tests of the factored path against an autograd loop."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import funcgrad
from funcgrad.gradients.rows import dense as dense_rows
from funcgrad.gradients.rows import factored as factored_rows
from funcgrad.gradients.rows.result import rows_of
from tests.oracle import assert_rows, backward_rows, flat
from tests.zoo import Net

seeded = settings(max_examples=60, derandomize=True, deadline=None, database=None)


def loss_fn(model, x):
    return model(x).sin().sum()


def check(model, x, **options):
    expected = backward_rows(model, [lambda s=s: loss_fn(model, s[None]) for s in x])
    assert_rows(funcgrad.per_sample_grads(model, loss_fn, x, **options), expected)
    grads = funcgrad.per_sample_grads(model, loss_fn, x, engine="vmap", **options)
    norms = flat(expected).norm(dim=1)
    clipped = flat({name: g[None] for name, g in grads.clipped_sum(0.5).items()})[0]
    torch.testing.assert_close(clipped, (0.5 / norms).clamp(max=1) @ flat(expected))
    assert_rows(grads, expected)
    one_row = {name: g[None] for name, g in grads.sum("kahan").items()}
    torch.testing.assert_close(flat(one_row)[0], flat(expected).sum(0))
    if len(x) > 1:
        torch.testing.assert_close(grads.variance(), {k: g.var(0) for k, g in expected.items()})
    return grads


def is_factored(grads, name):
    return isinstance(rows_of(grads)[name], factored_rows.FactoredRows)


@st.composite
def convolutions(draw):
    dims = draw(st.integers(1, 3))

    def each(low, high):
        return draw(st.tuples(*[st.integers(low, high)] * dims))

    kernel, dilation, groups = each(1, 3), each(1, 2), draw(st.sampled_from([1, 2, 3]))
    padding = draw(st.sampled_from(["same", "valid", each(0, 2)]))
    stride = 1 if padding == "same" else each(1, 3)
    mode = draw(st.sampled_from(["zeros", "reflect", "replicate", "circular"]))
    channels = [groups * draw(st.sampled_from([1, 2, 14])) for _ in range(2)]
    layer = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[dims - 1]
    torch.manual_seed(0)
    conv = layer(*channels, kernel, stride, padding, dilation, groups, padding_mode=mode)
    size = [
        max(3, d * (k - 1) + 1) + extra
        for k, d, extra in zip(kernel, dilation, each(0, 1), strict=True)
    ]
    size[-1] += draw(st.sampled_from([0, 0, 16]))  # Wide images are unfolded in another way.
    forward = draw(
        st.sampled_from(
            [
                lambda m, x: m.f(x),
                lambda m, x: m.f(x[0]),
                lambda m, x: m.f(torch.cat([x, x.cos()])),
                lambda m, x: m.f(x) * m.f(x.cos()),
            ]
        )
    )
    x = torch.randn(draw(st.integers(1, 4)), channels[0], *size)
    return Net(forward, f=conv).double(), x.double()


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@settings(seeded, max_examples=150)
@given(convolutions(), st.sampled_from([None, 3]))
def test_convolution_options(case, chunk_size):
    check(*case, chunk_size=chunk_size)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("groups", [1, 2])
def test_a_wide_convolution_stays_factored(groups):
    conv = nn.Conv2d(32, 32, 2, padding="same", groups=groups).double()
    assert is_factored(check(conv, torch.randn(3, 32, 2, 2).double()), "weight")


@pytest.mark.parametrize("images", [1, 2])
@pytest.mark.parametrize(("stride", "dilation", "groups"), [(1, 1, 1), (2, 1, 2), (1, 2, 1)])
@pytest.mark.parametrize("size", [(1, 1), (3, 3)])
def test_many_channels_on_few_pixels(size, stride, dilation, groups, images):
    conv = nn.Conv2d(320, 48, 3, stride, dilation, dilation, groups)
    model = Net(lambda m, x: m.f(x[0]), f=conv).double()
    grads = check(model, torch.randn(3, images, 320, *size).double())
    assert rows_of(grads)["f.weight"]._cost_by_pixels < float("inf")


USES = [
    lambda w, ids, h: F.embedding(ids, w, padding_idx=-1).sum(1),
    lambda w, ids, h: F.embedding(ids[:, 0], w),
    lambda w, ids, h: F.linear(h, w)[:, :30],
    lambda w, ids, h: (h @ w.mT).tanh() @ w,
    lambda w, ids, h: torch.addmm(h, F.pad(h, (0, 10)), w),
    lambda w, ids, h: torch.matmul(w, h[0])[None, 5:35],
]


@seeded
@given(st.lists(st.sampled_from(USES), min_size=1, max_size=4), st.sampled_from([2**20, 64]))
def test_tied_uses_keep_their_cross_terms(uses, block):
    def forward(m, ids):
        h = ids[:, :1].double().expand(-1, 30).cumsum(1).cos()
        for use in uses:
            h = use(m.w, ids, h).tanh() + h
        return h

    torch.manual_seed(0)
    model = Net(forward, w=nn.Parameter(torch.randn(40, 30).double() / 5))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(factored_rows, "BLOCK", block)
        patch.setattr(dense_rows, "BLOCK", block)
        assert is_factored(check(model, torch.randint(36, 40, (7, 3))), "w")


def test_the_smaller_form_is_kept():
    model = nn.Sequential(nn.Linear(2, 40), nn.Linear(40, 40)).double()
    grads = check(model, torch.randn(3, 5, 2).double())
    assert [is_factored(grads, name) for name in ("0.weight", "1.weight")] == [False, True]


def test_norms_survive_cancellation_between_uses():
    layer, x = nn.Linear(30, 30, bias=False), torch.randn(4, 30)
    grads = funcgrad.per_sample_grads(layer, lambda m, x: (m(x) - m(x * 1.001)).sum(), x)
    expected = (x - x * 1.001).double().norm(dim=1) * 30**0.5
    assert is_factored(grads, "weight")
    torch.testing.assert_close(grads.norms().double(), expected, rtol=1e-6, atol=0)
    torch.testing.assert_close(grads.gram().diagonal().double(), expected**2, rtol=1e-6, atol=0)


@pytest.mark.parametrize("scale", [1e-30, 1e25])
def test_norms_and_cosines_where_float32_squares_leave_the_range(scale):
    model, x = nn.Linear(20, 20), torch.randn(3, 20)
    plain = funcgrad.per_sample_grads(model, loss_fn, x)
    scaled = funcgrad.per_sample_grads(model, lambda m, x: scale * loss_fn(m, x), x)
    torch.testing.assert_close(scaled.norms() / scale, plain.norms())
    torch.testing.assert_close(scaled.cosines(), plain.cosines())


def test_factors_alias_nothing_of_the_users():
    shared = torch.randn(1, 20)
    model = Net(
        lambda m, x: m.a(x) * m.b(shared) + m.c(m.a.bias), **{k: nn.Linear(20, 20) for k in "abc"}
    )
    x = torch.randn(3, 20)
    grads = funcgrad.per_sample_grads(model, loss_fn, x)
    before = {name: rows.clone() for name, rows in grads.items()}
    for tensor in (x, shared, *model.parameters()):
        tensor.data.zero_()
    torch.testing.assert_close(grads.dense(), before, rtol=0, atol=0)


def test_an_overwritten_input_raises_as_in_autograd():
    def overwriting(model, x):
        h = x + 1
        out = model(h)
        h.mul_(2)
        return out.sum()

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        funcgrad.per_sample_grads(nn.Linear(20, 20), overwriting, torch.randn(3, 20))
