"""Does DistributedDataParallel give the gradient of one process on the whole batch?"""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from funcgrad.checks.examine import (
    Allow,
    allowed_codes,
    examine,
    route_sources,
    switched_off,
)
from funcgrad.inputs.arguments import LossFn, Names, Route, require_function, trainable
from funcgrad.inputs.batch import count_samples, fingerprint, take
from funcgrad.inputs.losses import backward_total
from funcgrad.judge.hearing import hear
from funcgrad.ranks import check_timeout, gather_objects, require_group, together
from funcgrad.report.data import Report
from funcgrad.report.tables import listing
from funcgrad.runs.finding import Finding
from funcgrad.runs.request import Request
from funcgrad.runs.run import Pair, Run, Source, Unavailable
from funcgrad.sources.loops import whole_batch
from funcgrad.sources.ranks import InStep, data_parallel, own_group
from funcgrad.sources.route import RouteSource
from funcgrad.state.interrupts import interruptible


@dataclass(frozen=True)
class _Observable:
    """The real ranks, with one process that plays them in turn for the causes' observers."""

    real: Source
    played: Source | None

    def run(self, request: Request) -> Run:
        if not request.observers:
            return self.real.run(request)
        if self.played is None:
            raise Unavailable("cannot be observed")
        return self.played.run(request)


@interruptible
def check_distributed(
    model: nn.Module,
    loss_fn: LossFn,
    batch: Any,
    *,
    process_group: dist.ProcessGroup | None = None,
    params: Names = None,
    timeout: float = 600.0,
    allow: Allow = (),
) -> Report:
    """Judge real `DistributedDataParallel` over shards of `batch` against one process on all of it.

    Call it on every rank with the same whole batch; every rank gets the same report. Rank r takes
    the r-th piece, as `torch.tensor_split` cuts them. If `model` is wrapped already, its
    communication hooks run too. If a rank
    fails or dies, the others raise within `timeout` seconds.
    """
    group = require_group(process_group, "check_distributed")
    check_timeout(timeout)
    gather = partial(gather_objects, group=group, timeout=timeout)
    wrapper = model
    model = model.module if isinstance(model, DistributedDataParallel) else model
    seeds = gather(torch.get_rng_state())
    with together(group, timeout=timeout):
        require_function("loss_fn", loss_fn)
        shards = _shards(count_samples(batch), group.size())
        routes = whole_batch(loss_fn), _ranks_in_turn(loss_fn, shards, seeds)
        allow, shard = allowed_codes(allow), shards[group.rank()]
        whole, played = route_sources(model, routes, batch, params)
    if len(set(gather(fingerprint(batch)))) > 1:
        raise ValueError(
            "batch differs between the ranks. Pass the same whole batch on every rank: "
            "check_distributed cuts the shards itself."
        )
    faults = _differing(gather({k: fingerprint(p) for k, p in model.named_parameters()}))
    with together(group, timeout=timeout):
        unused = _has_unused(whole, loss_fn, shard)
    unused = any(gather(unused))
    with together(group, timeout=2 * timeout), own_group(group, timeout) as own:
        across = replace(whole, route=data_parallel(loss_fn, shard, own, unused, wrapper))
        single, real, in_turn = (InStep(s, own, timeout) for s in (whole, across, played))
        names = ("one process", "DistributedDataParallel")
        pair = Pair((single, real), names, "ranks", shards[-1].stop).remembered()
        report = examine(pair, allow, faults, causes=False)
        if report.ok or faults:
            return report
        # Played in turn, the ranks are not the same if the loss or a hook communicates.
        control = Pair((in_turn, pair.sources[1])).under(*switched_off(allow))
        faithful = hear(control).ruling.verdict.ok
        observable = _Observable(pair.sources[1], in_turn if faithful else None)
        return examine(replace(pair, sources=(pair.sources[0], observable)), allow)


def _has_unused(whole: RouteSource, loss_fn: LossFn, shard: range) -> bool:
    """A rehearsal without DDP, in which the user's errors surface while no rank waits."""

    def alone(model: nn.Module, batch: Any) -> None:
        backward_total(loss_fn(model, take(batch, count_samples(batch), shard)))

    run = replace(whole, route=alone, params=trainable(whole.model)).run(Request())
    return any(grad is None for grad in run.grads.values())


def _shards(size: int, ranks: int) -> list[range]:
    if size < ranks:
        raise ValueError(f"batch has {size} samples for {ranks} ranks. Pass at least one a rank.")
    ends = itertools.accumulate(
        (size // ranks + (r < size % ranks) for r in range(ranks)), initial=0
    )
    return [range(start, stop) for start, stop in itertools.pairwise(ends)]


def _ranks_in_turn(loss_fn: LossFn, shards: list[range], seeds: list[torch.Tensor]) -> Route:
    def route(model: nn.Module, batch: Any) -> None:
        for shard, seed in zip(shards, seeds, strict=True):
            torch.set_rng_state(seed)
            backward_total(loss_fn(model, take(batch, shards[-1].stop, shard)), len(shards))

    return route


def _differing(prints: list[dict[str, bytes]]) -> list[Finding]:
    if any(list(p) != list(prints[0]) for p in prints):
        raise ValueError(
            "model has different parameters on different ranks. Build the same on each."
        )
    names = {r: [k for k in p if p[k] != prints[0][k]] for r, p in enumerate(prints)}
    ranks = [rank for rank, different in names.items() if different]
    return [
        Finding(
            "forward", f"rank {r}: {listing(names[r])}", ("weights differ",), {"count": len(ranks)}
        )
        for r in ranks[:1]
    ]
