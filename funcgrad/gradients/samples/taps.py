"""Records the ops whose weight gradient is a product of their input and their output's gradient.

Watching ops instead of modules sees functional uses too, and under `vmap` the samples cannot mix.
A tapped op runs on a second handle of the weight, which is never differentiated. Every other use
goes through the first handle, so the two kinds of use add up to the whole gradient.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from funcgrad.gradients.engine import Unsupported
from funcgrad.gradients.rows.factors import Convolution, Kind, Lookup, Outer
from funcgrad.pytorch.private import alias, in_forward_mode, transform_level, version


class _Weight(NamedTuple):
    name: str
    transposed: bool
    spare: Tensor
    """The second handle, oriented like the tensor that the user holds."""


class Tap(NamedTuple):
    name: str
    kind: Kind
    input: Tensor
    version: int
    output: Tensor
    factors: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
    """From the input and the output's gradient to `Term.left` and `Term.right`."""


class Taps:
    """Each handler returns the op's result, or None to leave the op to ordinary autograd."""

    def __init__(self, handles: Mapping[str, Tensor], spares: Mapping[str, Tensor]) -> None:
        self.taps: list[Tap] = []
        self._level = transform_level()
        self._weights = {id(handles[n]): _Weight(n, False, spare) for n, spare in spares.items()}
        self._alive: list[Tensor] = []

    def handle(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor | None:
        handler = _HANDLERS.get(func)
        if handler is None or not any(id(a) in self._weights for a in (*args, *kwargs.values())):
            return None
        # A nested transform would differentiate the op again, through the second handle.
        nested = transform_level() != self._level or in_forward_mode()
        if nested or "out" in kwargs or not torch.is_grad_enabled():
            return None
        result: Tensor | None = handler(self, func, *args, **kwargs)
        return result

    def factors(self, gradients: Sequence[Tensor | None]) -> list[tuple[Tap, Tensor, Tensor]]:
        """The factors of each tap whose output got a gradient."""
        live = [(tap, g) for tap, g in zip(self.taps, gradients, strict=True) if g is not None]
        if any(version(tap.input) != tap.version for tap, _ in live):
            raise Unsupported("the input of a layer was overwritten after the layer had read it")
        # Under autocast the op saw its input rounded to the output's dtype.
        return [
            (tap, *tap.factors(tap.input.to(g.dtype) if tap.kind != Lookup() else tap.input, g))
            for tap, g in live
            if g.numel()
        ]

    def _record(self, name: str, kind: Kind, x: Tensor, out: Tensor, factors: Any) -> Tensor:
        self.taps.append(Tap(name, kind, x, version(x), out, factors))
        # The user's hooks and in-place ops act on the alias, downstream of the recorded output.
        return alias(out)

    def _product(self, weight: _Weight, x: Tensor, out: Tensor, outputs_first: bool) -> Tensor:
        def factors(x: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
            x, g = x.reshape(-1, x.shape[-1]), g.reshape(-1, g.shape[-1])
            return (g, x) if outputs_first != weight.transposed else (x, g)

        return self._record(weight.name, Outer(), x, out, factors)

    def _matrix(self, tensor: Any, x: Any) -> _Weight | None:
        usable = isinstance(x, Tensor) and x.layout == torch.strided and x.is_floating_point()
        return self._weights.get(id(tensor)) if usable and tensor.ndim == 2 else None

    def transpose(self, func: Any, input: Tensor, *dims: Any, **named: Any) -> Tensor | None:
        weight = self._weights[id(input)]
        if input.ndim != 2 or named or (dims and dims[0] % 2 == dims[1] % 2):
            return None
        result: Tensor = func(input, *dims)
        self._alive.append(result)  # Or its id could come to mean another tensor.
        self._weights[id(result)] = _Weight(weight.name, not weight.transposed, weight.spare.T)
        return result

    def is_weight(self, tensor: Tensor) -> bool:
        return id(tensor) in self._weights

    def linear(self, _: Any, input: Tensor, weight: Tensor, bias: Any = None) -> Tensor | None:
        if (tapped := self._matrix(weight, input)) is None:
            return None
        out = F.linear(input, tapped.spare, bias)
        return self._product(tapped, input, out, outputs_first=True)

    def addmm(self, func: Any, input: Any, mat1: Any, mat2: Any, **scales: Any) -> Tensor | None:
        if (tapped := self._matrix(mat2, mat1)) is None or scales.get("alpha", 1) != 1:
            return None
        out = func(input, mat1, tapped.spare, **scales)
        return self._product(tapped, mat1, out, outputs_first=False)

    def matmul(self, func: Any, *operands: Any, **named: Any) -> Tensor | None:
        if named or len(operands) != 2:
            return None
        a, b = operands
        if tapped := self._matrix(b, a):
            return self._product(tapped, a, func(a, tapped.spare), outputs_first=False)
        if tapped := self._matrix(a, b):
            x = b.mT if b.ndim > 1 else b
            out = self._product(tapped, x, x @ tapped.spare.T, outputs_first=True)
            return out.mT.contiguous() if b.ndim > 1 else out
        return None

    def embedding(
        self, func: Any, input: Tensor, weight: Tensor, padding_idx: Any = None, **options: Any
    ) -> Tensor | None:
        tapped = self._weights.get(id(weight))
        if tapped is None or tapped.transposed or options.get("scale_grad_by_freq"):
            return None

        def factors(index: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
            index, g = index.reshape(-1).long(), g.reshape(-1, g.shape[-1])
            if padding_idx is not None:
                g = g.masked_fill(index[:, None] == padding_idx % len(weight), 0)
            return index, g

        out = func(input, tapped.spare, padding_idx, **options)
        return self._record(tapped.name, Lookup(), input, out, factors)

    def convolution(
        self,
        func: Any,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Tensor | None:
        tapped = self._weights.get(id(weight))
        if tapped is None or tapped.transposed:
            return None
        out = func(input, tapped.spare, bias, stride, padding, dilation, groups)
        kernel = tuple(weight.shape[2:])
        stride, dilation = _each(stride, len(kernel)), _each(dilation, len(kernel))
        if padding == "same":
            totals = [gap * (size - 1) for gap, size in zip(dilation, kernel, strict=True)]
            sides = tuple((total // 2, total - total // 2) for total in totals)
        else:
            sides = tuple((p, p) for p in _each(0 if padding == "valid" else padding, len(kernel)))

        def factors(x: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
            return (g, x) if x.ndim == weight.ndim else (g[None], x[None])

        kind = Convolution(kernel, stride, sides, dilation, groups)
        return self._record(tapped.name, kind, input, out, factors)


def _each(value: Any, dims: int) -> tuple[int, ...]:
    values = tuple(value) if isinstance(value, (tuple, list)) else (value,)
    return tuple(map(int, values * dims if len(values) == 1 else values))


_tensor: Any = Tensor
_HANDLERS: dict[Any, Callable[..., Tensor | None]] = {
    F.linear: Taps.linear,
    F.embedding: Taps.embedding,
    **dict.fromkeys([torch.addmm, Tensor.addmm], Taps.addmm),
    **dict.fromkeys([torch.matmul, Tensor.matmul, Tensor.__matmul__], Taps.matmul),
    **dict.fromkeys([torch.mm, Tensor.mm], Taps.matmul),
    **dict.fromkeys([F.conv1d, F.conv2d, F.conv3d], Taps.convolution),
    **dict.fromkeys([torch.t, Tensor.t, torch.transpose, Tensor.transpose], Taps.transpose),
    **dict.fromkeys([_tensor.T.__get__, _tensor.mT.__get__], Taps.transpose),
}
