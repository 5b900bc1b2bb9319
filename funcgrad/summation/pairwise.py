"""Pairwise summation: neighbours are added, then neighbouring sums, and so on."""

import torch
from torch import Tensor

from funcgrad.summation.blocks import tile_shape


def pairwise_sum(rows: Tensor) -> Tensor:
    # A tile's height is a power of two, so tiles are whole subtrees and do not change the result.
    height, width = tile_shape(rows, blocks=4)
    bands = rows.split(height)
    partial = rows.new_empty(len(bands), rows.shape[1])
    buffers = rows.new_empty(2, (len(bands[0]) + 1) // 2, width)
    for band, totals in zip(bands, partial, strict=True):
        for tile, total in zip(band.split(width, 1), totals.split(width), strict=True):
            # Adding zero turns -0.0 into 0.0, as in torch.sum.
            torch.add(_fold(tile, *buffers[:, :, : len(total)]), 0.0, out=total)
    return partial[0] if len(bands) == 1 else pairwise_sum(partial)


def _fold(tile: Tensor, buffer: Tensor, other: Tensor) -> Tensor:
    while (count := tile.shape[0]) > 1:
        pairs, odd = divmod(count, 2)
        torch.add(tile[: 2 * pairs : 2], tile[1::2], out=buffer[:pairs])
        if odd:
            buffer[pairs] = tile[-1]
        tile, buffer, other = buffer[: pairs + odd], other, buffer
    return tile[0]
