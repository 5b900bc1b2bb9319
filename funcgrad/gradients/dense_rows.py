"""One parameter's rows, held in full."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from funcgrad.state.memory import widest

BLOCK = 2**20  # Entries that are worked on at a time.


def at_least_single(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def out_of_range(squares: Tensor, dtype: torch.dtype) -> Tensor:
    """Which sums of squares, computed in `dtype`, may have overflowed or underflowed."""
    info = torch.finfo(dtype)
    return ~((squares > info.tiny / info.eps**2) & (squares < info.max))


def _real(rows: Tensor) -> Tensor:
    return torch.view_as_real(rows.resolve_conj()).flatten(1) if rows.is_complex() else rows


def careful_gram(blocks: Iterator[tuple[int, Tensor]], n: int, device: torch.device) -> Tensor:
    """Inner products with every step in the widest dtype."""
    gram = torch.zeros(n, n, dtype=widest(device), device=device)
    for _, block in blocks:
        wide = _real(block).to(gram.dtype)
        gram.addmm_(wide, wide.T)
    return gram


def quick_gram(blocks: Iterator[tuple[int, Tensor]], n: int, device: torch.device) -> Tensor:
    gram = torch.zeros(n, n, dtype=widest(device), device=device)
    for _, block in blocks:
        block = _real(block.to(at_least_single(block.dtype)))
        gram += block @ block.T
    return gram


class DenseRows:
    def __init__(self, rows: Tensor) -> None:
        self.rows = rows
        self.n, self.shape = len(rows), rows.shape[1:]
        self.dtype, self.device = rows.dtype, rows.device

    @property
    def nbytes(self) -> int:
        return self.rows.nbytes

    def select(self, samples: slice | Tensor) -> DenseRows:
        return DenseRows(self.rows[samples])

    def write(self, out: Tensor) -> None:
        out.copy_(self.rows)

    def blocks(self) -> Iterator[tuple[int, Tensor]]:
        """All rows, a few flattened entries at a time: the first entry's index, and `[n, k]`."""
        flat = self.rows.reshape(self.n, math.prod(self.shape))
        step = max(256, BLOCK // self.n)
        for start in range(0, flat.shape[1], step):
            yield start, flat[:, start : start + step]

    def squared_norms(self) -> Tensor:
        wide, dtype = widest(self.device), at_least_single(self.dtype.to_real())
        squares = torch.zeros(self.n, dtype=wide, device=self.device)
        for _, block in self.blocks():
            squares += torch.linalg.vector_norm(_real(block), dim=1, dtype=dtype).to(wide).square()
        doubtful = out_of_range(squares, dtype)
        if doubtful.any():
            squares[doubtful] = sum(
                (_real(block[doubtful]).to(wide).square().sum(1) for _, block in self.blocks()),
                squares.new_zeros(()),
            )
        return squares

    def gram(self) -> Tensor:
        gram = quick_gram(self.blocks(), self.n, self.device)
        doubtful = out_of_range(gram.diagonal(), at_least_single(self.dtype))
        if doubtful.any() and self.rows[doubtful].any():
            return careful_gram(self.blocks(), self.n, self.device)
        return gram

    def weighted_sum(self, weights: Tensor) -> Tensor:
        total = torch.empty(math.prod(self.shape), dtype=self.dtype, device=self.device)
        weights = weights.to(self.device, at_least_single(self.dtype))
        for start, block in self.blocks():
            total[start : start + block.shape[1]] = weights @ block.to(weights.dtype)
        return total.view(self.shape)
