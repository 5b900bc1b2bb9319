"""The rows of every parameter, and the figures that users want from them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from numbers import Real
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from funcgrad.gradients.engine import Engine
from funcgrad.gradients.rows.base import (
    WITHOUT_ROWS,
    Rows,
    expand,
    figure_dtype,
    inner_products,
    mean_and_scatter,
    without_autocast,
)
from funcgrad.gradients.rows.dense import SMALL, DenseRows
from funcgrad.gradients.rows.factored import FactoredRows
from funcgrad.report.html import blocks_html
from funcgrad.report.plots import plot_gradients
from funcgrad.report.tables import MAX_ROWS, Table, blocks_text, figure
from funcgrad.state.memory import require_room, widest
from funcgrad.summation.reduce import check_method, reduce_sum

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_GRAM_ROWS = 256


class Gradients(Mapping[str, Tensor]):
    """A read-only mapping from each parameter's name to its rows, `[n, *parameter.shape]`.

    A weight's rows may be held as factors, and are then formed anew each time they are read. Rows
    that are held in full are handed out as they are: clone them before writing to them.
    """

    def __init__(
        self,
        rows: Mapping[str, Rows],
        labels: tuple[Any, ...],
        losses: Tensor,
        engine: Engine,
        part: str,
    ) -> None:
        self._rows, self._labels, self._losses = dict(rows), labels, losses
        self._engine, self._part = engine, part
        self._device = next(iter(rows.values())).device
        kinds = {r.dtype: r for r in rows.values()}.values()
        self._dtype = functools.reduce(torch.promote_types, map(figure_dtype, kinds))

    @property
    def labels(self) -> tuple[Any, ...]:
        """Each row's name: the keys of a dict of losses, and otherwise 0, 1, 2 and so on."""
        return self._labels

    @property
    def losses(self) -> Tensor:
        """Each row's loss, `[n]`."""
        return self._losses

    @property
    def engine(self) -> Engine:
        """What ran, and why if it was a fall back."""
        return self._engine

    def __getitem__(self, name: str) -> Tensor:
        with self._plain():
            return expand(self._rows[name])

    def __contains__(self, name: object) -> bool:
        return name in self._rows

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def _plain(self) -> AbstractContextManager[Any]:
        return without_autocast(self._device)

    def dense(self, out: Mapping[str, Tensor] | None = None) -> dict[str, Tensor]:
        """All rows as a plain dict. Pass an earlier result as `out` to reuse its memory."""
        if out is None:
            factored = [rows for rows in self._rows.values() if isinstance(rows, FactoredRows)]
            size = sum(rows.n * math.prod(rows.shape) * rows.dtype.itemsize for rows in factored)
            require_room(size, self._device, "All rows", WITHOUT_ROWS)
            return dict(self.items())
        for name, rows in self._rows.items():
            _check_out(name, out.get(name) if isinstance(out, Mapping) else None, rows)
        with torch.no_grad(), self._plain():
            for name, rows in self._rows.items():
                rows.write(out[name])
        return out if isinstance(out, dict) else dict(out)

    def sum(
        self, method: str | None = None, weights: Tensor | Sequence[float] | None = None
    ) -> dict[str, Tensor]:
        """Each parameter's rows added up, each first multiplied by its weight.

        With no `method` this is a matrix product of the factors, as accurate as `backward()`. A
        method of `reduce_sum` forms the rows a block at a time and adds them that way.
        """
        n = len(self._labels)
        if method is not None:
            check_method(method)
        if weights is not None:
            if not isinstance(weights, Tensor):
                weights = torch.tensor(weights, dtype=widest(self._device), device=self._device)
            if weights.shape != (n,):
                raise ValueError(
                    f"weights has shape {tuple(weights.shape)}, but there are {n} rows. "
                    "Pass one weight a row."
                )
            weights = weights.detach()
        with self._plain():
            if method is not None and n:
                return {k: _sum_by(method, rows, weights) for k, rows in self._rows.items()}
            weights = torch.ones(n, device=self._device) if weights is None else weights
            return {name: rows.weighted_sum(weights) for name, rows in self._rows.items()}

    def clipped_sum(self, max_norm: float) -> dict[str, Tensor]:
        """The sum of the rows, each first scaled down to a norm of at most `max_norm`.

        The norm is over all parameters, as in DP-SGD. It costs the norms and one matrix product a
        weight, and forms no rows. A row that is not finite makes the sum so.

        >>> import funcgrad
        >>> model, x = torch.nn.Linear(2, 1, bias=False), torch.tensor([[3.0, 4.0], [0.0, 1.0]])
        >>> funcgrad.per_sample_grads(model, lambda m, x: m(x).sum(), x).clipped_sum(2.5)
        {'weight': tensor([[1.5000, 3.0000]])}
        """
        limit = _positive("max_norm", max_norm)
        norms = self._total(lambda rows: rows.squared_norms()).sqrt()
        return self.sum(weights=torch.where(norms <= limit, 1.0, limit / norms))

    def dot(self, other: Gradients) -> Tensor:
        """The inner products of these n rows with the m rows of `other`, `[n, m]`.

        Both must hold the same parameters. Rows that are held as factors are formed only a block
        at a time, and only where that is quicker.
        """
        if not isinstance(other, Gradients):
            raise TypeError(
                f"other is a {type(other).__name__}, but it must be a Gradients. Pass the result "
                "of per_sample_grads, per_loss_grads or grads_of."
            )
        for name in {**self._rows, **other._rows}:
            mine, theirs = _described(self._rows.get(name)), _described(other._rows.get(name))
            if mine != theirs:
                raise ValueError(
                    f"other has other parameters: {name!r} is {mine} here and {theirs} there. "
                    "Compute both from the same model, with the same params."
                )
        with self._plain():
            products = (inner_products(r, other._rows[k]) for k, r in self._rows.items())
            return self._added(products).to(self._dtype)

    def _added(self, parts: Iterable[Tensor]) -> Tensor:
        return functools.reduce(torch.add, (part.to(self._device) for part in parts))

    def _total(self, measure: Callable[[Rows], Tensor]) -> Tensor:
        with self._plain():
            return self._added(map(measure, _pooled(self._rows.values(), self._device)))

    def norms(self) -> Tensor:
        """Each row's L2 norm over all parameters, `[n]`, in float32 or wider."""
        return self._total(lambda rows: rows.squared_norms()).sqrt().to(self._dtype)

    def parameter_norms(self) -> dict[str, Tensor]:
        """Each row's L2 norm within each parameter, `[n]`."""
        with self._plain():
            return {k: r.squared_norms().sqrt().to(self._dtype) for k, r in self._rows.items()}

    def gram(self) -> Tensor:
        """The rows' inner products over all parameters, `[n, n]`."""
        return self._total(lambda rows: rows.gram()).to(self._dtype)

    def cosines(self) -> Tensor:
        """The cosines between the rows, `[n, n]`. Those of a row of zeros are 0."""
        gram = self._total(lambda rows: rows.gram())
        norms = gram.diagonal().sqrt()
        return _cosine(gram, norms[:, None] * norms).to(self._dtype)

    def variance(self, *, correction: int = 1) -> dict[str, Tensor]:
        """Each entry's variance over the rows, as `torch.var` gives it, in float32 or wider."""
        degrees = max(0, len(self._labels) - correction)
        with self._plain():
            return {
                name: (mean_and_scatter(rows)[1] / degrees).to(figure_dtype(rows))
                for name, rows in self._rows.items()
            }

    def _blocks(self) -> list[str | Table]:
        n = len(self._labels)
        squares = self._total(lambda rows: rows.squared_norms())
        along = self._total(_along_total)
        total = along.sum()
        rest = (total - 2 * along + squares).clamp_min(0)
        columns = [
            self._losses,
            squares.sqrt(),
            along / total,
            _cosine(along - squares, (squares * rest).sqrt()),
        ]
        losses, norms, shares, cosines = (column.tolist() for column in columns)
        headers = [
            self._part,
            "value" if self._part == "loss" else "loss",
            "norm",
            "share of total",
            "cosine with rest",
        ]
        table = [
            [
                str(label),
                f"{losses[i]:.4g}",
                figure(norms[i]),
                f"{shares[i]:.1%}",
                f"{cosines[i]:+.3f}",
            ]
            for i, label in enumerate(self._labels)
        ]
        if 2 < n <= _MAX_GRAM_ROWS:
            lowest, partner = self.cosines().fill_diagonal_(2).min(1)
            headers.append("most opposed")
            for row, cosine, j in zip(table, lowest.tolist(), partner.tolist(), strict=True):
                row.append(f"{self._labels[j]} {cosine:+.3f}")
        if n > MAX_ROWS:
            order = squares.argsort(descending=True).tolist()
            table = [table[i] for i in order]
        parts = self._part if n == 1 else {"loss": "losses", "sample": "samples"}[self._part]
        title = f"Gradients of {n} {parts} for {len(self)} parameters. Engine: {self._engine}."
        return [title, Table(headers, table)]

    def __repr__(self) -> str:
        return blocks_text(self._blocks())

    def _repr_html_(self) -> str:
        return blocks_html(self._blocks())

    def plot(self) -> Figure:
        """A heat map of the cosines, and the norms by layer. Needs matplotlib."""
        norms = {name: norm.cpu().numpy() for name, norm in self.parameter_norms().items()}
        return plot_gradients(list(map(str, self._labels)), self.cosines().cpu().numpy(), norms)


def rows_of(gradients: Gradients) -> Mapping[str, Rows]:
    """The rows as they are held, for the layers above."""
    return gradients._rows


def _pooled(all_rows: Iterable[Rows], device: torch.device) -> list[Rows]:
    """Small rows side by side as those of one parameter, so that each figure takes few ops."""
    small, rest = [], []
    for rows in all_rows:
        here = rows.device == device and not rows.dtype.is_complex
        if here and isinstance(rows, DenseRows) and rows.rows.numel() <= 4 * SMALL:
            small.append(rows.matrix())
        else:
            rest.append(rows)
    return [DenseRows(torch.cat(small, 1)), *rest] if small else rest


def _positive(name: str, value: Any) -> float:
    number = value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
    if isinstance(number, bool) or not isinstance(number, Real):
        raise TypeError(f"{name} is a {type(value).__name__}, but it must be one positive number.")
    if not float(number) > 0:
        raise ValueError(f"{name} is {number!r}, but it must be positive.")
    return float(number)


def _described(rows: Rows | None) -> str:
    return "missing" if rows is None else f"{tuple(rows.shape)} of {rows.dtype} on {rows.device}"


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, widest(tensor.device)))


def _along_total(rows: Rows) -> Tensor:
    """Each row's inner product with the sum of all rows."""
    along = torch.zeros(rows.n, dtype=widest(rows.device), device=rows.device)
    if rows.n <= _MAX_GRAM_ROWS:
        return rows.gram().sum(1)
    for _, block in rows.blocks():
        along += (_wide(block) @ _wide(block).sum(0).conj()).real
    return along


def _cosine(products: Tensor, norms: Tensor) -> Tensor:
    return torch.where(norms == 0, 0.0, products / norms).clamp(-1, 1)


def _sum_by(method: str, rows: Rows, weights: Tensor | None) -> Tensor:
    total = torch.empty(math.prod(rows.shape), dtype=rows.dtype, device=rows.device)
    for start, block in rows.blocks():
        if weights is not None:
            block = (block * weights.to(rows.device, figure_dtype(rows))[:, None]).to(rows.dtype)
        total[start : start + block.shape[1]] = reduce_sum(block, method=method)
    return total.view(rows.shape)


def _check_out(name: str, out: object, rows: Rows) -> None:
    wanted = ((rows.n, *rows.shape), rows.dtype, rows.device)
    found = (tuple(out.shape), out.dtype, out.device) if isinstance(out, Tensor) else out
    if found != wanted:
        raise ValueError(
            f"out[{name!r}] is {'missing' if out is None else found}, but the rows have the shape, "
            f"dtype and device {wanted}. Pass an earlier .dense() of a batch of the same size."
        )
