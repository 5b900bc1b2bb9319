"""Joins the rows of several chunks, writing each chunk straight into its final place."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from funcgrad.gradients.rows.base import Rows, expand, new_rows
from funcgrad.gradients.rows.dense import DenseRows
from funcgrad.gradients.rows.factored import FactoredRows
from funcgrad.gradients.rows.factors import Term
from funcgrad.gradients.rows.pool import make_room, uninitialised
from funcgrad.pytorch.tensors import storage_key

Samples = range | list[int]


class Collector:
    def __init__(self, params: Mapping[str, Tensor], n: int) -> None:
        self._params, self._n = params, n
        self.rows: dict[str, Rows] = {}
        self._filled: list[int] = []

    def add(self, samples: Samples, chunk: Mapping[str, Rows]) -> None:
        if len(samples) == self._n:
            self.rows = _unshared(chunk)
            return
        if not self.rows:
            size = sum(rows.nbytes for rows in chunk.values()) * self._n // len(samples)
            require_room_for_result(size, self._params, self._n)
            self.rows = {name: self._empty_like(name, rows) for name, rows in chunk.items()}
        for name, rows in chunk.items():
            self._put(name, samples, rows)
        self._filled += samples

    def _empty_like(self, name: str, rows: Rows) -> Rows:
        def room(part: Tensor) -> Tensor:
            return uninitialised((self._n, *part.shape[1:]), part.dtype, part.device)

        if isinstance(rows, DenseRows):
            return DenseRows(new_rows(self._n, rows))
        terms = [Term(term.kind, *map(room, term.tensors)) for term in rows.terms]
        return FactoredRows(terms, self._n, self._params[name])

    def _put(self, name: str, samples: Samples, rows: Rows) -> None:
        where = slice(samples.start, samples.stop) if isinstance(samples, range) else samples
        whole = self.rows[name]
        if isinstance(whole, FactoredRows):
            if isinstance(rows, FactoredRows) and _layout(whole) == _layout(rows):
                for i, theirs in enumerate(rows.terms):
                    length = max(whole.terms[i].left.shape[1], theirs.left.shape[1])
                    mine = whole.terms[i] = whole.terms[i].padded(length)
                    for out, part in zip(mine.tensors, theirs.padded(length).tensors, strict=True):
                        out[where] = part
                self.rows[name] = FactoredRows(whole.terms, self._n, self._params[name])
                return
            # These samples took another path through the model.
            dense = new_rows(self._n, whole)
            filled = torch.tensor(self._filled, dtype=torch.long, device=dense.device)
            if self._filled:
                dense[filled] = expand(whole.select(filled))
            whole = self.rows[name] = DenseRows(dense)
        if isinstance(where, slice):
            rows.write(whole.rows[where])
        else:
            whole.rows[where] = expand(rows)


def require_room_for_result(size: int, params: Mapping[str, Tensor], n: int) -> None:
    device = next(iter(params.values())).device
    instead = "Select parameters with params=, ask for fewer rows, or use funcgrad.scan."
    make_room(size, device, f"{n} rows of these parameters", instead)


def _unshared(chunk: Mapping[str, Rows]) -> dict[str, Rows]:
    """Backward hands one tensor to both operands of a sum. Users may write to the rows they get."""
    factored = [rows for rows in chunk.values() if isinstance(rows, FactoredRows)]
    taken = {storage_key(t) for rows in factored for term in rows.terms for t in term.tensors}
    result = dict(chunk)
    for name, rows in chunk.items():
        if isinstance(rows, DenseRows):
            if storage_key(rows.rows) in taken:
                result[name] = DenseRows(rows.rows.clone())
            taken.add(storage_key(rows.rows))
    return result


def _layout(rows: FactoredRows) -> list[object]:
    """What must agree for two chunks' terms to be joined. Missing positions are padded."""
    return [(t.kind, t.left.shape[2:], t.right.shape[2:]) for t in rows.terms]
