import math

import pytest
import torch

from funcgrad import reduce_sum
from funcgrad.summation import blocks
from funcgrad.summation.reduce import METHODS
from funcgrad.summation.stream import running_sum
from tests.summation.reference import DTYPES, assert_same_bits, extremes, spread

every_method = pytest.mark.parametrize("method", METHODS)


def streamed(rows, method, **options):
    stream = running_sum(method, **options)
    for row in rows:
        stream.add(row)
    return stream


@every_method
@pytest.mark.parametrize("dtype", [*DTYPES, torch.complex64], ids=str)
def test_every_prefix_has_the_bits_of_reduce_sum(method, dtype, monkeypatch):
    monkeypatch.setattr(blocks, "_GRAIN", 32)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    rows = spread(15, 80, dtype) * (1 + 2j if dtype.is_complex else 1)
    rows[3, 0], rows[5, 1], rows[6, :3], rows[:, 3] = math.inf, math.nan, -math.inf, -0.0
    rows = rows.view(15, 8, 10).mT
    stream = running_sum(method)
    for count, row in enumerate(rows, 1):
        stream.add(row)
        assert_same_bits(stream.total(), reduce_sum(rows[:count], method=method))


@every_method
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_overflow_matches_reduce_sum(method, dtype):
    rows = extremes(dtype)
    assert_same_bits(streamed(rows, method).total(), reduce_sum(rows, method=method))


@every_method
@pytest.mark.parametrize("shape", [(), (0, 2), (3,)])
def test_neither_terms_nor_totals_alias_the_state(method, shape):
    term = torch.ones(shape, requires_grad=True)
    stream = streamed([term], method)
    term.detach().fill_(2)
    stream.total().fill_(7)
    stream.add(term)
    assert torch.equal(term, torch.full(shape, 2.0))
    assert torch.equal(stream.total(), torch.full(shape, 3.0))
    assert not stream.total().requires_grad


@every_method
def test_a_widened_stream_sums_in_float32(method):
    rows = spread(100, 20, torch.bfloat16)
    stream = streamed(rows, method, widen=True)
    assert_same_bits(stream.total(torch.float32), reduce_sum(rows.float(), method=method))
    assert stream.total().dtype == torch.bfloat16


def test_a_float64_total_keeps_neumaiers_correction():
    assert streamed(torch.tensor([1e8, 1.0]), "neumaier").total(torch.float64).item() == 1e8 + 1


@pytest.mark.parametrize(
    ("method", "size"),
    [("naive", 4), ("pairwise", 4 * 8), ("kahan", 8), ("neumaier", 8), ("exact", 16)],
)
def test_bytes_of_state_for_an_element_after_255_terms(method, size):
    stream = streamed(spread(255, 10, torch.float32), method)
    assert sum(plane.untyped_storage().nbytes() for plane in stream.planes.values()) == 10 * size


def test_bad_use_is_refused():
    with pytest.raises(ValueError, match="method is 'fast'"):
        running_sum("fast")
    with pytest.raises(ValueError, match="no terms"):
        running_sum("naive").total()
    stream = streamed(torch.ones(1, 3), "naive")
    for term in (torch.ones(1), torch.ones(3).double()):
        with pytest.raises(ValueError, match="earlier terms"):
            stream.add(term)
    assert stream.total().tolist() == [1, 1, 1]
