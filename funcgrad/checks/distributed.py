"""Does DistributedDataParallel give the gradient of one process on the whole batch?"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from funcgrad.causes.explain import explain
from funcgrad.checks.compare import new_trial
from funcgrad.checks.data_parallel import data_parallel_runs
from funcgrad.checks.routes import whole_batch
from funcgrad.inputs.arguments import LossFn, Names, Route, require_function
from funcgrad.inputs.batch import count_samples, fingerprint, take
from funcgrad.inputs.losses import backward_total
from funcgrad.judge.decide import Judgement, judge
from funcgrad.judge.measure import distance
from funcgrad.judge.nudge import Nudge
from funcgrad.judge.reporting import summary_of
from funcgrad.judge.rules import allowances
from funcgrad.judge.trial import Context, Outcome, Trial
from funcgrad.ranks import check_timeout, gather_objects, require_group, together
from funcgrad.report.data import Cause, Report, Verdict
from funcgrad.report.tables import listing

Runs = dict[torch.dtype | None, Outcome]


@dataclass(frozen=True)
class _Recorded(Trial):
    """Answers the judge's first runs of route B with those of the real ranks.

    Its further experiments depend on what each rank measures, so they must not communicate. They
    use route B itself, which plays all the ranks in turn.
    """

    real: Runs = field(default_factory=dict)

    def run(
        self,
        side: int,
        dtype: torch.dtype | None = None,
        *contexts: Context,
        nudge: Nudge | None = None,
    ) -> Outcome:
        if side == 0 or dtype not in self.real or contexts:
            return super().run(side, dtype, *contexts, nudge=nudge)
        real = self.real[dtype]
        if nudge is None:
            return real
        moved, still = super().run(1, dtype, nudge=nudge).grads, super().run(1, dtype).grads
        grads = {
            name: g if g is None or moved[name] is None else g + (moved[name] - still[name])  # type: ignore[operator]
            for name, g in real.grads.items()
        }
        return replace(real, grads=grads)


def check_distributed(
    model: nn.Module,
    loss_fn: LossFn,
    batch: Any,
    *,
    process_group: dist.ProcessGroup | None = None,
    params: Names = None,
    timeout: float = 600.0,
) -> Report:
    """Judge real `DistributedDataParallel` over shards of `batch` against one process on all of it.

    Call it on every rank with the same whole batch; every rank gets the same report. Rank r takes
    the r-th piece, as `torch.tensor_split` cuts them. `model` may be wrapped already. If a rank
    fails or dies, the others raise within `timeout` seconds.
    """
    group = require_group(process_group, "check_distributed")
    check_timeout(timeout)
    gather = partial(gather_objects, group=group, timeout=timeout)
    model = model.module if isinstance(model, DistributedDataParallel) else model
    seeds = gather(torch.get_rng_state())
    with together(group, timeout=timeout):
        require_function("loss_fn", loss_fn)
        shards = _shards(count_samples(batch), group.size())
        routes = whole_batch(loss_fn), _ranks_in_turn(loss_fn, shards, seeds)
        trial = new_trial(
            model, routes, batch, params, ("one process", "DistributedDataParallel"), "ranks"
        )
    if len(set(gather(fingerprint(batch)))) > 1:
        raise ValueError(
            "batch differs between the ranks. Pass the same whole batch on every rank: "
            "check_distributed cuts the shards itself."
        )
    differing = _differing(gather({k: fingerprint(p) for k, p in model.named_parameters()}))
    real = data_parallel_runs(trial, loss_fn, shards[group.rank()], group, timeout)
    with trial.sandbox():
        # From here on every rank works alike, so a loss that communicates still finds its peers.
        _adopt_first_rank(model, gather, group.rank())
        torch.set_rng_state(seeds[0])
        with together(group, timeout=timeout):
            report = _judged(trial, real, differing)
    first: Report = gather(report)[0]
    return first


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


def _differing(prints: list[dict[str, bytes]]) -> dict[int, list[str]]:
    """For each rank whose weights are not rank 0's, the parameters that differ."""
    if any(list(p) != list(prints[0]) for p in prints):
        raise ValueError(
            "model has different parameters on different ranks. Build the same on each."
        )
    names = {r: [k for k in p if p[k] != prints[0][k]] for r, p in enumerate(prints)}
    return {rank: different for rank, different in names.items() if different}


def _adopt_first_rank(model: nn.Module, gather: Callable[[Any], list[Any]], rank: int) -> None:
    """Give the sandbox rank 0's weights and buffers."""
    tensors = [*model.parameters(), *model.buffers()]
    for tensor, prints in zip(
        tensors, zip(*gather(list(map(fingerprint, tensors))), strict=True), strict=True
    ):
        if len(set(prints)) > 1:
            tensor.detach().copy_(gather(None if rank else tensor.detach().cpu())[0])


def _judged(trial: Trial, real: Runs, differing: dict[int, list[str]]) -> Report:
    judgement = judge(_Recorded(**vars(trial), real=real))
    report = judgement.report
    causes = () if report.ok else explain(trial, judgement)
    random = bool(causes) and causes[0].code == "randomness"
    if report.verdict is Verdict.MISMATCH and not (
        differing or random or _faithful(trial, real, judgement)
    ):
        causes = _from_real_runs(trial, real, judgement)
    if not differing:
        return replace(report, causes=causes)
    rank, names = next(iter(differing.items()))
    cause = Cause(
        "forward",
        f"rank {rank}: {listing(names)}",
        f"the ranks' weights differ: {len(differing)} of them do not hold rank 0's.",
        "Seed every rank alike or load the same checkpoint, and update the weights on every rank.",
    )
    summary = summary_of(Verdict.MISMATCH, trial.names) if report.ok else report.summary
    verdict = Verdict.MISMATCH if report.ok else report.verdict
    return replace(report, verdict=verdict, summary=summary, causes=(cause, *causes))


def _faithful(trial: Trial, real: Runs, judgement: Judgement) -> bool:
    """Whether playing the ranks in turn gives what they give. Not so if the loss communicates."""
    if torch.float64 not in real:
        return True
    played, allowed = trial.run(1, torch.float64).grads, allowances(judgement.evidence)
    return all(distance(g, played[k]) <= allowed[k] for k, g in real[torch.float64].grads.items())


def _from_real_runs(trial: Trial, real: Runs, judgement: Judgement) -> tuple[Cause, ...]:
    """The one cause that the ranks' final gradients can prove."""

    def stored(*_: Any) -> None:
        for name, grad in real[torch.float64].grads.items():
            trial.params[name].grad = grad

    causes = explain(replace(trial, routes=(trial.routes[0], stored)), judgement)
    return tuple(cause for cause in causes if cause.code == "scale")
