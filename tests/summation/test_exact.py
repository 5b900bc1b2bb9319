import pytest
import torch

from funcgrad import reduce_sum
from funcgrad.summation.digits import TERMS_BETWEEN_CARRIES
from funcgrad.summation.stream import running_sum
from tests.summation.reference import (
    DTYPES,
    any_finite,
    assert_same_bits,
    exact_sum,
    extremes,
    near_ties,
    spread,
)


def cancelling(dtype):
    large = any_finite(8, 100, dtype)
    return torch.cat([large, any_finite(2, 100, dtype, seed=1), -large])


INPUTS = {
    "ordinary": lambda dtype: spread(50, 100, dtype),
    "two rows": lambda dtype: spread(2, 300, dtype),
    "every exponent": lambda dtype: any_finite(12, 200, dtype),
    "subnormal": lambda dtype: spread(12, 100, dtype) * torch.finfo(dtype).smallest_normal,
    "cancelling": cancelling,
    "ties": lambda dtype: near_ties(600, dtype),
    "extremes": extremes,
}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("case", INPUTS)
def test_the_sum_is_correctly_rounded_in_any_order(case, dtype):
    rows = INPUTS[case](dtype)
    expected = exact_sum(rows)
    shuffled = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    assert_same_bits(reduce_sum(rows, method="exact"), expected)
    assert_same_bits(reduce_sum(shuffled, method="exact"), expected)
    stream = running_sum("exact")
    for row in shuffled:
        stream.add(row)
    assert_same_bits(stream.total(), expected)
    for other in DTYPES:
        assert torch.equal(stream.total(other), exact_sum(rows, other))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_is_not_rounded_through_float32(dtype):
    eps = torch.finfo(dtype).eps
    x = torch.tensor([1024, 512 * eps, 2.0**-20], dtype=dtype)
    assert x.double().sum().float().to(dtype) == 1024
    assert reduce_sum(x, method="exact") == 1024 * (1 + eps)


def test_digits_are_carried_before_they_overflow():
    # Just under 2^16 is the largest digit; four intervals of them would not fit in an int64.
    term = torch.tensor([1.0, -1.0], dtype=torch.float64) * (2.0**16 - 2.0**-32)
    count = 4 * TERMS_BETWEEN_CARRIES
    assert torch.equal(reduce_sum(term.expand(count, 2), method="exact"), term * count)
    stream = running_sum("exact")
    for _ in range(2 * TERMS_BETWEEN_CARRIES + 1):
        stream.add(term)
    assert torch.equal(stream.total(), term * stream.count)
