"""Runs one step of real DistributedDataParallel, in the working precision and in float64."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from funcgrad.gradients.stateless import LossModule
from funcgrad.inputs.arguments import LossFn
from funcgrad.inputs.batch import count_samples, take
from funcgrad.inputs.losses import backward_total, total_loss
from funcgrad.judge.trial import Outcome, Trial
from funcgrad.ranks import RankError, gather_objects, together


def data_parallel_runs(
    trial: Trial, loss_fn: LossFn, shard: range, group: dist.ProcessGroup, timeout: float
) -> dict[torch.dtype | None, Outcome]:
    """By dtype, where None is the working precision. float64 is left out if a rank refuses it."""
    size = count_samples(trial.batch)

    def alone(model: nn.Module, batch: Any) -> None:
        backward_total(loss_fn(model, take(batch, size, shard)))

    # A rehearsal without DDP, so that the user's errors surface while no rank waits for another.
    rehearsal = replace(trial, routes=(alone, alone))
    with together(group, timeout=timeout):
        everything = replace(
            rehearsal, params={k: p for k, p in trial.model.named_parameters() if p.requires_grad}
        )
        unused = any(grad is None for grad in everything.run(0).grads.values())
        try:
            refused = not rehearsal.run(0, torch.float64)
        except Exception:
            refused = True
    unused, refused = map(
        any, zip(*gather_objects((unused, refused), group, timeout=timeout), strict=True)
    )

    with together(group, timeout=2 * timeout), _own_group(group, timeout) as own:

        def across(model: nn.Module, batch: Any) -> None:
            module = LossModule(model, lambda m, part: total_loss(loss_fn(m, part)))
            # Without the initial broadcast, which would hide weights that differ.
            wrapped = DistributedDataParallel(
                module, process_group=own, find_unused_parameters=unused, init_sync=False
            )
            wrapped(take(batch, size, shard)).backward()

        real = replace(trial, routes=(across, across))
        return {
            dtype: real.run(0, dtype) for dtype in ([None] if refused else [None, torch.float64])
        }


@contextmanager
def _own_group(group: dist.ProcessGroup, timeout: float) -> Iterator[dist.ProcessGroup]:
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
