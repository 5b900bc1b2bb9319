"""One use of a weight, held as the two small factors whose product is each sample's gradient.

Every tensor here has the samples along dim 0. `T` counts the positions (tokens, pixels) at which
the weight was applied, and the weight is seen as `groups` matrices of `A` by `B`.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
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


@dataclass(frozen=True)
class Routed:
    """As `Outer`, for a stack of matrices: position t used number `route[t]`, or none of them."""

    groups: int


Kind = Outer | Lookup | Convolution | Routed


class Term(NamedTuple):
    kind: Kind
    left: Tensor
    right: Tensor
    route: Tensor | None = None

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        pair = self.left, self.right
        return pair if self.route is None else (*pair, self.route)

    @property
    def groups(self) -> int:
        return self.kind.groups if isinstance(self.kind, (Convolution, Routed)) else 1

    @property
    def positions(self) -> int:
        """The `T` of `matrices`."""
        if isinstance(self.kind, Convolution):
            return self.left.shape[1] * math.prod(self.left.shape[3:])
        if self.route is not None:
            return _places(self.route, self.groups)[1]
        return self.left.shape[1]

    def select(self, samples: slice | Tensor) -> Term:
        return Term(self.kind, *(tensor[samples] for tensor in self.tensors))

    def padded(self, length: int) -> Term:
        """With positions that add nothing, until dim 1 has this length."""
        extra = length - self.left.shape[1]
        if not extra:
            return self
        left, right = (
            F.pad(t, (0, 0) * (t.ndim - 2) + (0, extra)) for t in (self.left, self.right)
        )
        route = None if self.route is None else F.pad(self.route, (0, extra), value=self.groups)
        return Term(self.kind, left, right, route)

    def matrices(self) -> tuple[Tensor, Tensor]:
        """The factors as `[n, groups, T, A]` and `[n, groups, T, B]`."""
        if self.route is not None:
            places, capacity = _places(self.route, self.groups)
            shape = len(self.route), self.groups, capacity
            return _spread(self.left, places, shape), _spread(self.right, places, shape)
        if not isinstance(self.kind, Convolution):
            return self.left[:, None], self.right[:, None]
        return by_position(self.left, self.groups), _patches(self.right, self.kind).mT


def by_position(images: Tensor, groups: int) -> Tensor:
    """From `[n, images, channels, ...]` to `[n, groups, positions, channels of a group]`."""
    n, count, channels = images.shape[:3]
    return images.reshape(n, count, groups, channels // groups, -1).movedim(1, 3).flatten(3).mT


def joined(terms: Sequence[Term], dim: int) -> Term:
    """Terms of one kind as one: more samples along dim 0, or more positions along dim 1."""
    if len(terms) == 1:
        return terms[0]
    columns = zip(*(term.tensors for term in terms), strict=True)
    return Term(terms[0].kind, *(torch.cat(column, dim) for column in columns))


def stacked_terms(samples: Sequence[Sequence[Term]]) -> list[Term]:
    """From each sample's own terms, whose tensors lack the sample dim, to those of all samples."""
    by_kind: dict[Kind, list[list[Term]]] = defaultdict(lambda: [[] for _ in samples])
    for i, terms in enumerate(samples):
        for term in terms:
            by_kind[term.kind][i].append(term)
    result = []
    for kind, each in by_kind.items():
        like = next(terms[0] for terms in each if terms)
        length = max(sum(len(term.left) for term in terms) for terms in each)
        tensors = [t.new_zeros(len(each), length, *t.shape[1:]) for t in like.tensors]
        if isinstance(kind, Routed):
            tensors[2].fill_(kind.groups)
        for i, terms in enumerate(each):
            columns = zip(*(term.tensors for term in terms), strict=True)
            for tensor, column in zip(tensors, columns, strict=False):
                torch.cat(column, out=tensor[i, : sum(map(len, column))])
        result.append(Term(kind, *tensors))
    return result


def by_expert(route: Tensor, experts: int) -> tuple[Tensor, list[int]]:
    """The order that sorts positions by expert, and how many each has. Those of none come last."""
    return route.argsort(stable=True), route.bincount(minlength=experts + 1).tolist()


def _places(route: Tensor, groups: int) -> tuple[Tensor, int]:
    """Each position's index in a flat `[n, groups, capacity]`, and that capacity.

    Positions of no group get the index after the last.
    """
    chosen = route[..., None] == torch.arange(groups, device=route.device)
    turn = (chosen.cumsum(1) * chosen).sum(2)
    capacity = max(1, int(turn.max())) if turn.numel() else 1
    first = torch.arange(len(route), device=route.device)[:, None] * groups + route
    places = torch.where(turn > 0, first * capacity + turn - 1, len(route) * groups * capacity)
    return places.flatten(), capacity


def _spread(factor: Tensor, places: Tensor, shape: tuple[int, int, int]) -> Tensor:
    spread = factor.new_zeros(math.prod(shape) + 1, factor.shape[2])
    return spread.index_copy_(0, places, factor.flatten(0, 1))[:-1].view(*shape, -1)


def _patches(x: Tensor, conv: Convolution) -> Tensor:
    """What the kernel saw at each position, as `[n, groups, B, T]`."""
    n, images, channels, *sizes = x.shape
    if images != 1 or sizes[-1] > _NARROW or 1 in (math.prod(sizes), math.prod(conv.kernel)):
        return _unfolded(x, conv)
    index = _pixel_numbers(x, conv)
    pixels = F.pad(x.reshape(n, channels, math.prod(sizes)), (1, 0))
    patches = pixels.gather(2, index.flatten().expand(n, channels, -1))
    return patches.view(n, conv.groups, channels // conv.groups * len(index), index.shape[1])


def _pixel_numbers(x: Tensor, conv: Convolution) -> Tensor:
    """`[kernel, T]`: the pixel under each entry of the kernel, counted from 1. Padding is 0."""
    shape = x.shape[1], 1, *x.shape[3:]
    numbers = torch.arange(1, math.prod(shape) + 1, device=x.device).view(1, *shape)
    return _unfolded(numbers, replace(conv, groups=1))[0, 0]


def patch_products(x: Tensor, conv: Convolution) -> Tensor:
    """`[n, groups, T, T]`: the patches' inner products, added up from those of their pixels.

    Patches overlap, so this needs fewer multiplications by about the size of the kernel.
    """
    pixels, index = by_position(x, conv.groups), _pixel_numbers(x, conv)
    products = F.pad(pixels @ pixels.mT, (1, 0, 1, 0))
    pairs = index[:, :, None] * products.shape[3] + index[:, None]
    terms = products.flatten(2).gather(2, pairs.flatten().expand(*products.shape[:2], -1))
    return torch.unflatten(terms, 2, pairs.shape).sum(2)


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
