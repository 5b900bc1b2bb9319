"""Per-sample rows from one vectorized pass: `vmap` over the gradient of a stateless call."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.func import vjp, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import PackedSequence

from funcgrad.gradients.engine import Unsupported
from funcgrad.gradients.rows.base import Rows, smaller_form
from funcgrad.gradients.rows.collect import Collector, Samples, require_room_for_result
from funcgrad.gradients.rows.factors import Kind, Term
from funcgrad.gradients.samples.mode import Branched, OverBudget, SampleMode
from funcgrad.gradients.samples.taps import Taps
from funcgrad.gradients.stateless import StatelessLoss
from funcgrad.gradients.stateless_mode import refuse_leaks, refuse_scripted, unsupported
from funcgrad.inputs.arguments import LossFn
from funcgrad.inputs.batch import map_columns, take
from funcgrad.inputs.losses import total_loss
from funcgrad.pytorch.graph import leaves_of, nodes_of
from funcgrad.pytorch.private import quiet_vmap
from funcgrad.state.memory import is_out_of_memory, working_budget
from funcgrad.state.preserve import Saved, eager
from funcgrad.state.randomness import RandomState

_MAX_BRANCHINGS = 3
# On a CPU, larger activations cost page faults, and fewer samples read large weights too often.
_CPU_ACTIVATION, _CPU_SAMPLES = 2**23, 16


class _Unbatchable:
    """Stands for a column of Python objects. Code that only passes it along stays vectorized."""

    def __len__(self) -> int:
        return 1

    def _refuse(self, *_: Any) -> NoReturn:
        raise unsupported("the loss reads a part of the batch that is not a plain tensor")

    __getitem__ = __iter__ = __getattr__ = __eq__ = __repr__ = __array__ = _refuse
    __dict__ = __class__ = property(_refuse)


class VectorizedPass:
    def __init__(
        self, model: nn.Module, loss_fn: LossFn, params: Mapping[str, Tensor], saved: Saved
    ) -> None:
        refuse_scripted(saved.found.modules)
        self._loss = StatelessLoss(model, loss_fn, saved.found.held)
        self._params, self._saved = params, saved
        self._device = next(iter(params.values())).device
        self._sample_bytes = self._largest = 0

    def run(
        self, batch: Any, n: int, chunk_size: int | None, random_state: RandomState
    ) -> tuple[dict[str, Rows], Tensor]:
        """All rows and losses. Chunks are cut further when memory runs out or samples branch."""
        budget = working_budget(self._device) if chunk_size is None else math.inf
        size = chunk_size or n
        collector = Collector(self._params, n)
        losses: dict[int, Tensor] = {}
        queue: deque[tuple[Samples, int]] = deque([(range(n), 0)])
        with _vmap_friendly_kernels(self._saved.found.modules):
            while queue:
                samples, depth = queue.popleft()
                if len(samples) > size:
                    cut = math.ceil(len(samples) / math.ceil(len(samples) / size))
                    queue.appendleft((samples[cut:], depth))
                    samples = samples[:cut]
                count = len(samples)
                if count < n:
                    self._saved.rewind()
                try:
                    share = budget / count if count > 1 and not self._sample_bytes else math.inf
                    chunk, loss = self._chunk(take(batch, n, samples), count, n, share)
                except Branched as branch:
                    if depth == _MAX_BRANCHINGS:
                        raise branch.where from None
                    for side in (False, True):
                        group = [i for i, t in zip(samples, branch.taken, strict=True) if t == side]
                        queue.append((group, depth + 1))
                    continue
                except (Exception, OverBudget) as error:
                    over_budget = isinstance(error, OverBudget)
                    if count == 1 or not (over_budget or is_out_of_memory(error)):
                        raise
                    # One sample alone shows how many fit the budget.
                    size, budget = (1, budget) if over_budget else (count // 2, math.inf)
                    queue.appendleft((samples, depth))
                    continue
                if random_state.python_moved():
                    raise Unsupported("Python's or NumPy's random numbers would be shared")
                collector.add(samples, chunk)
                losses.update(zip(samples, loss.unbind(), strict=True) if count < n else ())
                del chunk
                if budget < math.inf:
                    size = self._best_size(budget)
        return collector.rows, torch.stack([losses[i] for i in range(n)]) if losses else loss

    def _best_size(self, budget: float) -> int:
        # Half, to leave the backward pass room for its own tensors.
        size = max(1, int(budget / 2 // max(1, self._sample_bytes)))
        if self._device.type != "cpu":
            return size
        return min(size, max(_CPU_SAMPLES, _CPU_ACTIVATION // max(1, self._largest)))

    def _chunk(
        self, batch: Any, n: int, total: int, budget: float
    ) -> tuple[dict[str, Rows], Tensor]:
        columns: list[Tensor] = []
        map_columns(lambda column: _gather(columns, column), batch, n)
        handles = {name: p.detach() for name, p in self._params.items()}
        spares = {n: p.detach() for n, p in handles.items() if p.ndim > 1 and p.is_floating_point()}
        # Flat tuples cross the transforms fastest. A kind has two factors, and None plain rows.
        kinds: list[tuple[str, Kind | None]] = []

        def one_sample(zero: Tensor, *sample: Tensor) -> tuple[Tensor, ...]:
            results: list[Tensor] = []

            def differentiate(*inputs: Tensor) -> Tensor:
                direct = dict(zip(handles, inputs, strict=False))
                taps = Taps(direct, dict(zip(spares, inputs[len(direct) :], strict=True)))
                table = self._loss.substitutes({id(p): direct[k] for k, p in self._params.items()})
                mode = SampleMode(table, self._saved.found, taps, zero, budget)
                own = map(mode.own, (tensor[None] for tensor in sample), columns)
                alone = map_columns(
                    lambda c: next(own) if _batchable(c) else _Unbatchable(), batch, n
                )
                loss = total_loss(mode.run(lambda: self._loss(table, alone)))
                if not loss.requires_grad:
                    raise Unsupported("the loss does not depend on the selected parameters")
                self._plan(loss, direct, mode.bytes, total, budget)
                self._largest = mode.largest
                for name, kind, tensors in _gradients(loss, direct, taps):
                    kinds.append((name, kind))
                    results.extend(tensors)
                return loss

            loss = vjp(differentiate, *handles.values(), *spares.values())[0]
            return loss, *(result.detach() for result in results)

        zeros = torch.zeros(n, device=self._device)
        losses, *results = vmap(one_sample, randomness="different")(zeros, *columns)
        refuse_leaks(losses, self._params)
        dense: dict[str, Tensor] = {}
        terms: dict[str, list[Term]] = defaultdict(list)
        with torch.no_grad(), torch.autocast(self._device.type, enabled=False):
            for name, kind in reversed(kinds):  # Popped, so that what is not kept is freed at once.
                last = results.pop().detach()
                if kind is None:
                    dense[name] = last
                else:
                    terms[name].append(Term(kind, _owned(results.pop()), _owned(last)))
            rows = {
                name: smaller_form(parameter, n, dense.pop(name, None), terms.pop(name, []))
                for name, parameter in self._params.items()
            }
        return rows, losses.detach()

    def _plan(
        self, loss: Tensor, handles: Mapping[str, Tensor], used: int, total: int, budget: float
    ) -> None:
        """Count the dense rows that the backward pass is about to write."""
        if total * sum(p.nbytes for p in self._params.values()) > 2**28:
            leaves = leaves_of(nodes_of(loss))
            dense = sum(p.nbytes for k, p in self._params.items() if id(handles[k]) in leaves)
            if not self._sample_bytes:
                require_room_for_result(total * dense, self._params, total)
            used += 2 * dense
        if used > budget:
            raise OverBudget
        self._sample_bytes = used


def _gradients(
    loss: Tensor, direct: Mapping[str, Tensor], taps: Taps
) -> Iterator[tuple[str, Kind | None, list[Tensor]]]:
    """Unlike `torch.func.grad`, this builds no graph of the backward pass, and forms no zeros for
    a weight whose every use was tapped.
    """
    wanted = [*direct.values(), *(tap.output for tap in taps.taps)]
    found = torch.autograd.grad(loss, wanted, allow_unused=True)
    yield from ((k, None, [g]) for k, g in zip(direct, found, strict=False) if g is not None)
    yield from ((tap.name, tap.kind, pair) for tap, *pair in taps.factors(found[len(direct) :]))


def _batchable(column: Any) -> bool:
    return isinstance(column, Tensor) and column.layout == torch.strided


def _gather(columns: list[Tensor], column: Any) -> Any:
    if isinstance(column, PackedSequence):
        raise Unsupported("the batch holds a packed sequence")
    if _batchable(column):
        columns.append(column)
    return column


def _owned(factor: Tensor) -> Tensor:
    """A factor that all samples share may be the user's own tensor, so it is copied."""
    factor = factor.detach()
    if len(factor) == 1 or factor.stride(0) == 0:
        return factor[:1].clone().expand_as(factor)
    return factor


@contextmanager
def _vmap_friendly_kernels(modules: list[nn.Module]) -> Iterator[None]:
    """Switch off fused kernels that have no batching rule."""
    backends: Any = torch.backends
    before = backends.mkldnn.enabled, backends.cudnn.enabled, backends.mha.get_fastpath_enabled()
    try:
        backends.mha.set_fastpath_enabled(False)
        if any(isinstance(module, nn.RNNBase) for module in modules):
            backends.mkldnn.enabled = backends.cudnn.enabled = False
        with sdpa_kernel(SDPBackend.MATH), quiet_vmap(), eager():
            yield
    finally:
        backends.mkldnn.enabled, backends.cudnn.enabled = before[:2]
        backends.mha.set_fastpath_enabled(before[2])
