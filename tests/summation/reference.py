"""Sums in rational arithmetic, and inputs that are hard to sum."""

import math
from fractions import Fraction

import torch

DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16]
INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def nearest(value: Fraction, dtype) -> Fraction | float:
    """`value` rounded to `dtype` with ties to even, or an infinity."""
    info, size = torch.finfo(dtype), abs(value)
    power = Fraction(2) ** (size.numerator.bit_length() - size.denominator.bit_length())
    binade = max(power if power <= size else power / 2, Fraction(info.smallest_normal))
    spacing = binade * Fraction(info.eps)
    rounded = round(value / spacing) * spacing
    if abs(rounded) > info.max:
        return math.inf if value > 0 else -math.inf
    return rounded


def columns(rows):
    return [[Fraction(value) for value in column] for column in rows.flatten(1).T.tolist()]


def exact_sum(rows, dtype=None):
    dtype = dtype or rows.dtype
    totals = [float(nearest(sum(column), dtype)) for column in columns(rows)]
    return torch.tensor(totals, dtype=dtype).view(rows.shape[1:])


def assert_same_bits(actual, expected):
    """Equal, with the same signs of zero. Any NaN matches any other."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    if not actual.is_complex():
        assert ((actual.signbit() == expected.signbit()) | expected.isnan()).all()


def spread(count, width, dtype, seed=0):
    """Terms over four decades, far from overflow."""
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(count, width, generator=generator, dtype=torch.float64)
    return (values * 10 ** (4 * torch.rand(count, width, generator=generator) - 3)).to(dtype)


def any_finite(count, width, dtype, seed=0):
    """Random bit patterns, so every exponent occurs."""
    generator = torch.Generator().manual_seed(seed)
    noise = torch.randint(256, (count, width * dtype.itemsize), generator=generator)
    return noise.to(torch.uint8).view(dtype).nan_to_num(0.0, 0.0, 0.0)


def near_ties(width, dtype):
    """A float, half its spacing, a nudge of either sign or none, and two terms that cancel."""
    base, noise = any_finite(2, width, dtype)
    above = (base.view(INTEGERS[dtype.itemsize]) + 1).view(dtype)
    half = (above - base).nan_to_num(0.0, 0.0, 0.0) / 2
    index = torch.arange(width)
    nudge = (half * (index % 3 - 1) * 0.5 ** (index % 71 + 1)).to(dtype)
    noise = noise * (index % 2)
    return torch.stack([noise, base, half, nudge, -noise])


def extremes(dtype):
    """Every choice of four terms from the edges of the format."""
    info = torch.finfo(dtype)
    half_spacing = 2.0 ** (math.frexp(info.max)[1] - 2) * info.eps
    edges = [info.max, half_spacing, info.smallest_normal, info.smallest_normal * info.eps]
    values = torch.tensor([0.0, *edges, *(-edge for edge in edges)], dtype=dtype)
    return torch.combinations(values, 4, with_replacement=True).T
