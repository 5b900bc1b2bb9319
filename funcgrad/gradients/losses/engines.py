"""Three ways from several losses to their rows: `vjp`, a batched backward pass, and a loop."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.func import vjp, vmap

from funcgrad.gradients.engine import Unsupported
from funcgrad.gradients.losses.backward_pass import (
    gradient_of,
    muted,
    reentrant_function,
    write_row,
)
from funcgrad.gradients.ordinary import dense_result
from funcgrad.gradients.rows.base import Rows, smaller_form
from funcgrad.gradients.rows.collect import Collector, require_room_for_result
from funcgrad.gradients.rows.dense import DenseRows
from funcgrad.gradients.stateless import StatelessLoss
from funcgrad.gradients.stateless_mode import StatelessMode, refuse_leaks, refuse_scripted
from funcgrad.inputs.arguments import LossFn
from funcgrad.inputs.batch import map_tensors
from funcgrad.inputs.losses import LossError, Losses, constant_loss, separate_losses
from funcgrad.pytorch.graph import leaves_of, nodes_of
from funcgrad.pytorch.private import gradient_hooks, output_shapes, quiet_vmap
from funcgrad.state.memory import is_out_of_memory, working_budget
from funcgrad.state.preserve import eager
from funcgrad.state.reach import Reach

_CACHE, _CONVOLUTION_CACHE = 2**24 - 1, 2**22

Result = tuple[dict[str, Rows], tuple[Any, ...], Tensor]
"""Rows, labels and loss values."""
Pullback = Callable[[Tensor], Mapping[str, Tensor]]
"""From cotangents `[k, losses]` to k rows of each parameter that the losses reach."""


def stateless_rows(
    model: nn.Module,
    loss_fn: LossFn,
    batch: Any,
    params: Mapping[str, Tensor],
    found: Reach,
    chunk_size: int | None,
) -> Result:
    """One forward pass under `vjp`, then `vmap` over its pullback."""
    refuse_scripted(found.modules)
    stateless = StatelessLoss(model, loss_fn, found.held)
    seen: list[tuple[Losses, list[Node], set[str]]] = []

    def forward(handles: dict[str, Tensor]) -> Tensor:
        table = stateless.substitutes({id(p): handles[name] for name, p in params.items()})
        mode = StatelessMode(table, found)
        own = map_tensors(lambda tensor: mode.own(tensor, tensor), batch)
        result = mode.run(lambda: stateless(table, own))
        try:
            losses = separate_losses(result)
        except LossError as error:
            # The loss may depend on parameters that were not selected, or through a stale graph.
            raise Unsupported(str(error).partition(". ")[0]) from None
        nodes = nodes_of(losses.stacked)
        if _has_cdist(nodes):
            raise Unsupported("torch.cdist gives wrong rows when only its cotangent is batched")
        leaves = leaves_of(nodes)
        seen.append((losses, nodes, {name for name in handles if id(handles[name]) in leaves}))
        return losses.stacked

    with eager():
        values, pull = vjp(forward, {name: p.detach() for name, p in params.items()})  # type: ignore[misc]
    refuse_leaks(values, params)
    ((losses, nodes, used),) = seen

    def pullback(cotangents: Tensor) -> Mapping[str, Tensor]:
        return _for_each(lambda v: {k: g for k, g in pull(v)[0].items() if k in used}, cotangents)

    rows = _pull_all(pullback, values, params, nodes, chunk_size, losses.independent)
    return rows, losses.labels, values.detach()


def batched_rows(losses: Losses, params: Mapping[str, Tensor], chunk_size: int | None) -> Result:
    """A backward pass over the ordinary graph, with a batch of cotangents."""
    nodes = nodes_of(losses.stacked)
    if name := reentrant_function(nodes, params.values()):
        raise Unsupported(f"{name} may run a backward pass of its own")
    leaves = leaves_of(nodes)
    used = {name: p for name, p in params.items() if id(p) in leaves}
    if not used:
        raise Unsupported("the losses do not reach the selected parameters")

    def backward(cotangents: Tensor, batched: bool = False) -> dict[str, Tensor]:
        found = torch.autograd.grad(
            losses.stacked,
            list(used.values()),
            cotangents,
            retain_graph=True,
            allow_unused=True,
            is_grads_batched=batched,
        )
        return {name: g for name, g in zip(used, found, strict=True) if g is not None}

    def pullback(cotangents: Tensor) -> Mapping[str, Tensor]:
        with muted(map(gradient_hooks, used.values())):  # They are applied to each row afterwards.
            if not _has_cdist(nodes):
                with suppress(RuntimeError):
                    return _for_each(backward, cotangents)
            # PyTorch's older batching loops inside most ops, so it knows more of them.
            return backward(cotangents, batched=True)

    rows = _pull_all(pullback, losses.stacked, params, nodes, chunk_size, losses.independent)
    return rows, losses.labels, losses.stacked.detach().clone()


def looped_rows(
    losses: Losses, params: Mapping[str, Tensor], others: Sequence[Tensor], first_only: bool = False
) -> Result:
    """One backward pass for each loss."""
    terms = losses.terms[:1] if first_only else losses.terms
    rows, connected = dense_result(params, len(terms)), first_only
    for i, term in enumerate(terms):
        gradient = gradient_of(term, list(params.values()), others)
        connected = connected or any(g is not None for g in gradient)
        write_row(rows.values(), i, gradient)
    if not connected:
        raise constant_loss()
    dense: dict[str, Rows] = {name: DenseRows(tensor) for name, tensor in rows.items()}
    return dense, losses.labels, losses.stacked.detach().clone()


def _for_each(pull: Pullback, cotangents: Tensor) -> Mapping[str, Tensor]:
    if len(cotangents) == 1:  # Batching rules would only add copies.
        return {name: g.to_dense()[None] for name, g in pull(cotangents[0]).items()}
    return dict(vmap(pull)(cotangents))


def _default_chunk(values: Tensor, nodes: Sequence[Node], row_bytes: int) -> int:
    """As many losses as fit the memory budget and, on a CPU, the cache.

    There a batch of cotangents saves only the overhead of each op, and not its arithmetic. Once the
    gradients outgrow the cache it costs page faults instead, and the batching rule of a convolution
    also transposes them twice.
    """
    shapes = (shape for node in nodes for shape in output_shapes(node))
    largest = max(map(math.prod, shapes)) * values.element_size()
    chunk = working_budget(values.device) // (row_bytes + 4 * largest + values.nbytes)
    if values.is_cpu:
        convolves = any(node.name().startswith("Convolution") for node in nodes)
        chunk = min(chunk, (_CONVOLUTION_CACHE if convolves else _CACHE) // max(1, largest))
    return max(1, int(chunk))


def _has_cdist(nodes: Iterable[Node]) -> bool:
    return any(node.name().startswith("CdistBackward") for node in nodes)


def _pull_all(
    pullback: Pullback,
    values: Tensor,
    params: Mapping[str, Tensor],
    nodes: Sequence[Node],
    chunk_size: int | None,
    independent: bool,
) -> dict[str, Rows]:
    n, row_bytes = len(values), sum(p.nbytes for p in params.values())
    require_room_for_result(n * row_bytes, params, n)
    chunk_size = chunk_size or _default_chunk(values, nodes, row_bytes)
    collector, start = Collector(params, n), 0
    with torch.no_grad(), quiet_vmap(), eager():
        while start < n:
            span = range(start, min(n, start + chunk_size))
            cotangents = torch.zeros(len(span), n, dtype=values.dtype, device=values.device)
            cotangents.diagonal(start).fill_(1)
            try:
                chunk = pullback(cotangents)
            except Exception as error:
                if len(span) == 1 or not is_out_of_memory(error):
                    raise
                chunk_size = len(span) // 2
                continue
            # Zero times one loss's NaN reaches every row, so the first row shows it.
            if independent and not start and not all(g[0].sum().isfinite() for g in chunk.values()):
                raise Unsupported(
                    "one loss has a non-finite gradient, which would spoil the others"
                )
            if any(
                gradient_hooks(params[k]) and not g.reshape(len(g), -1).any(1).all()
                for k, g in chunk.items()
            ):
                raise Unsupported("a parameter's hook must not run for a loss that misses it")
            rows = {k: smaller_form(p, len(span), chunk.get(k), []) for k, p in params.items()}
            collector.add(span, rows)
            start = span.stop
    return collector.rows
