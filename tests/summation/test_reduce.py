import itertools
import math

import pytest
import torch

from funcgrad import reduce_sum
from funcgrad.summation import blocks
from funcgrad.summation.reduce import METHODS
from funcgrad.summation.scalar import MAX_WIDTH
from tests.summation.reference import (
    DTYPES,
    any_finite,
    assert_same_bits,
    columns,
    extremes,
    near_ties,
    nearest,
    spread,
)

every_method = pytest.mark.parametrize("method", METHODS)
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def naive(terms, rounded):
    *_, total = itertools.accumulate(terms, lambda a, b: rounded(a + b))
    return total


def pairwise(terms, rounded):
    if len(terms) == 1:
        return terms[0]
    half = 2 ** ((len(terms) - 1).bit_length() - 1)
    return rounded(pairwise(terms[:half], rounded) + pairwise(terms[half:], rounded))


def kahan(terms, rounded):
    total = excess = 0
    for term in terms:
        corrected = rounded(term - excess)
        new = rounded(total + corrected)
        total, excess = new, rounded(rounded(new - total) - corrected)
    return total


def neumaier(terms, rounded):
    total = lost = 0
    for term in terms:
        new = rounded(total + term)
        total, lost = new, rounded(lost + (total + term - new))
    return rounded(total + lost)


@every_dtype
@pytest.mark.parametrize("width", [MAX_WIDTH, MAX_WIDTH + 1])
@pytest.mark.parametrize("textbook", [naive, pairwise, kahan, neumaier])
def test_each_method_is_its_textbook_algorithm_in_the_input_dtype(textbook, width, dtype):
    rows = spread(45, width, dtype)
    expected = [textbook(terms, lambda value: nearest(value, dtype)) for terms in columns(rows)]
    assert reduce_sum(rows, method=textbook.__name__).tolist() == expected


@every_dtype
@pytest.mark.parametrize("method", ["naive", "kahan", "neumaier"])
def test_narrow_and_wide_inputs_agree_on_ties_subnormals_and_overflow(method, dtype):
    for rows in (near_ties(400, dtype), extremes(dtype), any_finite(20, 200, dtype)):
        narrow = [reduce_sum(part, method=method) for part in rows.split(MAX_WIDTH, 1)]
        assert_same_bits(torch.cat(narrow), reduce_sum(rows, method=method))


@every_method
@pytest.mark.parametrize("shape", [(1, 70), (5, 700), (300, 70), (17_000, 1)])
def test_the_block_size_does_not_change_the_result(method, shape, monkeypatch):
    rows = spread(*shape, torch.float32)
    expected = reduce_sum(rows, method=method)
    monkeypatch.setattr(blocks, "_GRAIN", 32)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    assert_same_bits(reduce_sum(rows, method=method), expected)


@every_method
@every_dtype
def test_infinities_nan_and_zeros_behave_as_in_torch_sum(method, dtype):
    values = [math.inf, -math.inf, math.nan, 1.0, -1.0, -0.0]
    for count in (1, 3):
        rows = torch.tensor(list(itertools.product(values, repeat=count)), dtype=dtype).T
        assert_same_bits(reduce_sum(rows, method=method), rows.sum(0))
        narrow = [reduce_sum(part, method=method) for part in rows.split(MAX_WIDTH, 1)]
        assert_same_bits(torch.cat(narrow), rows.sum(0))


@every_method
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64, torch.complex128], ids=str)
@pytest.mark.parametrize("shape", [(), (1,), (0,), (0, 3), (1, 12), (3, 4, 5)])
def test_shapes_dims_and_layouts_follow_torch_sum(method, dtype, shape):
    x = torch.arange(math.prod(shape)).view(shape).to(dtype) * (1 + 2j if dtype.is_complex else 1)
    before = x.clone()
    for view in (x, x.transpose(0, -1), x.conj(), x.expand(2, *shape)):
        for dim in range(-max(view.ndim, 1), max(view.ndim, 1)):
            total = reduce_sum(view, dim=dim, method=method)
            torch.testing.assert_close(total, view.sum(dim), rtol=0, atol=0)
            total.add_(1)
    assert torch.equal(x, before)


@every_method
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
def test_the_result_is_differentiable(method, dtype):
    x = spread(10, 3, dtype).requires_grad_()
    assert torch.autograd.gradcheck(lambda x: reduce_sum(x, dim=1, method=method).mul_(2), x)


def test_a_million_terms():
    x = torch.ones(1_000_000, dtype=torch.bfloat16)
    # At 2^8 a bfloat16 has a spacing of 2, and adding 1 is a tie that rounds back down.
    assert reduce_sum(x, method="naive") == 2**8
    assert reduce_sum(x, method="exact") == torch.tensor(1e6).bfloat16()
    x = spread(1_000_000, 1, torch.float32).abs()
    true = math.fsum(x[:, 0].tolist())
    unit = 2.0**-24
    assert abs(reduce_sum(x, method="pairwise").item() - true) <= math.log2(len(x)) * unit * true
    assert abs(reduce_sum(x, method="kahan").item() - true) <= (2 + len(x) * unit) * unit * true


@pytest.mark.parametrize(
    ("x", "options", "error", "message"),
    [
        (torch.ones(2), {"method": "fast"}, ValueError, "'fast'.*naive, pairwise"),
        (torch.ones(2), {"dim": 1}, IndexError, "dim is 1.*-1 to 0"),
        (torch.ones(2), {"dim": (0,)}, TypeError, "one integer"),
        (torch.arange(2), {}, TypeError, "int64.*torch.sum"),
        (torch.ones(2).to_sparse(), {}, TypeError, "to_dense"),
        ([1.0], {}, TypeError, "x is a list"),
    ],
)
def test_bad_input_is_refused(x, options, error, message):
    with pytest.raises(error, match=message):
        reduce_sum(x, **options)
