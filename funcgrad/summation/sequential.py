"""Sums that take their terms left to right: naive, Kahan and Neumaier.

The steps write into buffers that the caller owns, so the inner loops allocate nothing.
"""

from collections.abc import Callable, Iterator
from itertools import chain

import torch
from torch import Tensor

from funcgrad.summation.blocks import block_size

Pair = tuple[Tensor, Tensor]
# step(old, term, new, spare), where old and new are (total, correction). The two corrections may
# be one buffer; the two totals may not.
Step = Callable[[Pair, Tensor, Pair, Pair], None]


def _finite_kahan_step(old: Pair, term: Tensor, new: Pair, spare: Pair) -> None:
    corrected = torch.add(term, old[1], out=new[1])
    total = torch.add(old[0], corrected, out=new[0])
    corrected.sub_(torch.sub(total, old[0], out=spare[0]))


def kahan_step(old: Pair, term: Tensor, new: Pair, spare: Pair) -> None:
    _finite_kahan_step(old, term, new, spare)
    # An infinite total leaves a NaN here, which the next step would feed back into the total.
    new[1].nan_to_num_(0.0, 0.0, 0.0)


def neumaier_step(old: Pair, term: Tensor, new: Pair, spare: Pair) -> None:
    """Collect each addition's exact error, by Knuth's TwoSum since that needs no comparison."""
    total = torch.add(old[0], term, out=new[0])
    term_kept = torch.sub(total, old[0], out=spare[0])
    old_kept = torch.sub(total, term_kept, out=spare[1])
    old_lost = torch.sub(old[0], old_kept, out=old_kept)
    term_lost = torch.sub(term, term_kept, out=term_kept)
    torch.add(old[1], old_lost.add_(term_lost), out=new[1])


def usable(correction: Tensor) -> Tensor:
    """Drop the NaN that an infinity leaves in a correction, so the total stays infinite."""
    return correction.nan_to_num(0.0, 0.0, 0.0)


def advance(step: Step, old: Pair, term: Tensor) -> Pair:
    """The state after one more flat term. `old` is left as it was."""
    new = torch.empty_like(old[0]), torch.empty_like(old[1])
    size = block_size(term)
    spares = old[0].new_empty(2, min(size, len(term)))
    for total, correction, block, *out in zip(
        *(tensor.split(size) for tensor in (*old, term, *new)), strict=True
    ):
        spare = spares[0, : len(block)], spares[1, : len(block)]
        step((total, correction), block, (out[0], out[1]), spare)
    return new


def naive_sum(rows: Tensor) -> Tensor:
    result = rows.new_zeros(rows.shape[1])
    size = block_size(rows)
    for block, total in zip(rows.split(size, 1), result.split(size), strict=True):
        for row in _each_row(block):
            total.add_(row)
    return result


def kahan_sum(rows: Tensor) -> Tensor:
    # Guarding against infinities costs a fifth pass over each row, so do it only on meeting one.
    total, _ = _run(_finite_kahan_step, rows)
    return total if total.isfinite().all() else _run(kahan_step, rows)[0]


def neumaier_sum(rows: Tensor) -> Tensor:
    total, correction = _run(neumaier_step, rows)
    return total.add_(usable(correction))


def _each_row(block: Tensor) -> Iterator[Tensor]:
    # Iterating over a tensor makes all its views at once, which outweigh a narrow input's data.
    return chain.from_iterable(block.split(1024))


def _run(step: Step, rows: Tensor) -> Pair:
    width = rows.shape[1]
    size = block_size(rows)
    totals, corrections = rows.new_zeros(width), rows.new_zeros(width)
    buffers = rows.new_empty(3, min(size, width))
    for block, total, correction in zip(
        rows.split(size, 1), totals.split(size), corrections.split(size), strict=True
    ):
        other, first_spare, second_spare = buffers[:, : len(total)]
        old, new, spare = (total, correction), (other, correction), (first_spare, second_spare)
        for row in _each_row(block):
            step(old, row, new, spare)
            old, new = new, old
        total.copy_(old[0])
    return totals, corrections
