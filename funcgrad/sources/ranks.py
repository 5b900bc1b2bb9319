"""One step of real DistributedDataParallel, as a source that every rank asks at once."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from funcgrad.gradients.stateless import LossModule
from funcgrad.inputs.arguments import LossFn, Route
from funcgrad.inputs.batch import count_samples, take
from funcgrad.inputs.losses import total_loss
from funcgrad.pytorch.private import communication_hooks
from funcgrad.ranks import RankError, gather_objects, together
from funcgrad.runs.request import Request
from funcgrad.runs.run import Run, Source, Unavailable


@dataclass(frozen=True)
class InStep:
    """Every rank runs the request, and all get rank 0's run. So all go on to ask the same."""

    source: Source
    group: dist.ProcessGroup
    timeout: float

    def run(self, request: Request) -> Run:
        answer: Run | str
        with together(self.group, timeout=2 * self.timeout):
            try:
                answer = self.source.run(request)
            except Unavailable as error:
                answer = str(error)
        shared = answer if not self.group.rank() or isinstance(answer, str) else _summary(answer)
        answers = gather_objects(shared, self.group, timeout=self.timeout)
        runs = [run for run in answers if isinstance(run, Run)]
        if len(runs) < len(answers):
            raise Unavailable(next(text for text in answers if isinstance(text, str)))
        return replace(
            runs[0],
            constants=frozenset().union(*(run.constants for run in runs)),
            kernels=tuple(dict.fromkeys(place for run in runs for place in run.kernels)),
        )


def _summary(run: Run) -> Run:
    return replace(run, grads={}, sketches={}, observed={})


def data_parallel(
    loss_fn: LossFn, shard: range, group: dist.ProcessGroup, unused: bool, wrapper: nn.Module
) -> Route:
    """With the communication hooks of `wrapper`, if that is a DistributedDataParallel."""

    def route(model: nn.Module, batch: Any) -> None:
        module = LossModule(model, lambda m, part: total_loss(loss_fn(m, part)))
        # Without the initial broadcast, which would hide weights that differ.
        wrapped = DistributedDataParallel(
            module, process_group=group, find_unused_parameters=unused, init_sync=False
        )
        for hook, state in communication_hooks(wrapper):
            wrapped.register_comm_hook(state, hook)
        wrapped(take(batch, count_samples(batch), shard)).backward()

    return route


@contextmanager
def own_group(group: dist.ProcessGroup, timeout: float) -> Iterator[dist.ProcessGroup]:
    """DDP's collectives take their time limit from the group, and a failure breaks the group."""
    ranks = dist.get_process_group_ranks(group)
    subgroup = len(ranks) < dist.get_world_size()
    limit = timedelta(seconds=timeout)
    own = dist.new_group(ranks, limit, dist.get_backend(group), use_local_synchronization=subgroup)
    try:
        yield own
    except RuntimeError as error:
        if isinstance(error, dist.DistError) or "gloo" in str(error):
            raise RankError(
                f"Rank {dist.get_rank()} lost contact with the other ranks during the backward "
                f"pass: one has failed, died or taken over {timeout:g} s. Look at their output."
            ) from error
        raise
    finally:
        dist.destroy_process_group(own)
