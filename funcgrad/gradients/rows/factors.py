"""One use of a weight, held as the two small factors whose product is each sample's gradient.

Every tensor here has the samples along dim 0. `T` counts the positions (tokens, pixels) at which
the weight was applied, and the weight is seen as `groups` matrices of `A` by `B`.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_NARROW = 16  # Up to this width of an image, gathering its patches beats a strided copy.


@dataclass(frozen=True)
class Outer:
    """A matrix product. The gradient is `left.T @ right`, from `[n, T, A]` and `[n, T, B]`."""


@dataclass(frozen=True)
class Lookup:
    """An embedding. Row `left[t]` of the gradient gains `right[t]`: `[n, T]` and `[n, T, B]`."""


@dataclass(frozen=True)
class Convolution:
    """`left` is the output's gradient and `right` the input, both `[n, images, channels, ...]`."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    dilation: tuple[int, ...]
    groups: int


Kind = Outer | Lookup | Convolution


class Term(NamedTuple):
    kind: Kind
    left: Tensor
    right: Tensor

    @property
    def groups(self) -> int:
        return self.kind.groups if isinstance(self.kind, Convolution) else 1

    @property
    def positions(self) -> int:
        if isinstance(self.kind, Convolution):
            return self.left.shape[1] * math.prod(self.left.shape[3:])
        return self.left.shape[1]

    def select(self, samples: slice | Tensor) -> Term:
        return Term(self.kind, self.left[samples], self.right[samples])

    def matrices(self) -> tuple[Tensor, Tensor]:
        """The factors as `[n, groups, T, A]` and `[n, groups, T, B]`."""
        if not isinstance(self.kind, Convolution):
            return self.left[:, None], self.right[:, None]
        n, images = self.left.shape[:2]
        grouped = self.left.reshape(n, images, self.groups, self.left.shape[2] // self.groups, -1)
        return grouped.movedim(1, 3).flatten(3).mT, _patches(self.right, self.kind).mT


def _patches(x: Tensor, conv: Convolution) -> Tensor:
    """What the kernel saw at each position, as `[n, groups, B, T]`."""
    n, images, channels, *sizes = x.shape
    if images != 1 or sizes[-1] > _NARROW or 1 in (math.prod(sizes), math.prod(conv.kernel)):
        return _unfolded(x, conv)
    # The pixels' numbers are unfolded instead. They start at 1, so that padding points to a zero.
    numbers = torch.arange(1, math.prod(sizes) + 1, device=x.device).view(1, 1, 1, *sizes)
    index = _unfolded(numbers, replace(conv, groups=1))
    pixels = F.pad(x.reshape(n, channels, numbers.numel()), (1, 0))
    patches = pixels.gather(2, index.flatten().expand(n, channels, -1))
    return patches.view(n, conv.groups, channels // conv.groups * index.shape[2], index.shape[3])


def _unfolded(x: Tensor, conv: Convolution) -> Tensor:
    dims = len(conv.kernel)
    if any(map(any, conv.padding)):
        x = F.pad(x, [side for pair in reversed(conv.padding) for side in pair])
    for i, (size, stride, gap) in enumerate(
        zip(conv.kernel, conv.stride, conv.dilation, strict=True)
    ):
        x = x.unfold(3 + i, (size - 1) * gap + 1, stride)[..., ::gap]
    x = x.unflatten(2, (conv.groups, -1))  # [n, images, groups, channels, *positions, *kernel]
    x = x.permute(0, 2, 3, *range(4 + dims, 4 + 2 * dims), 1, *range(4, 4 + dims))
    return x.reshape(len(x), conv.groups, math.prod(x.shape[2 : 3 + dims]), -1)
