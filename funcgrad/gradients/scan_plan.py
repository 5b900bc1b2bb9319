"""Which samples of a loader this process scans, and where each stands in the data set."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from funcgrad.state.batch import fingerprint

Gather = Callable[[Any], list[Any]]
"""Every rank's value, in rank order."""


@dataclass(frozen=True)
class Plan:
    batches: Iterator[tuple[Any, Tensor | None]]
    """Each batch with its samples' indices, or with None if only their order is known."""
    length: int | None
    dealt: bool = False
    """Whether the ranks take turns at one stream of batches."""


@dataclass(frozen=True)
class _Batches:
    groups: list[Tensor]

    def __iter__(self) -> Iterator[list[int]]:
        return (group.tolist() for group in self.groups)


def own_order(loader: Iterable[Any], ranks: int) -> Any:
    """What this rank's loader would yield: indices for a DataLoader, else an iterator."""
    if not isinstance(loader, Iterable) or isinstance(loader, (Tensor, dict, str)):
        raise TypeError(
            f"loader is a {type(loader).__name__}, but must yield batches. Pass a DataLoader or a "
            "list of batches; for a single batch, pass [batch]."
        )
    if not _is_indexed(loader):
        return iter(loader)
    assert isinstance(loader, DataLoader)
    if loader.batch_size is None:  # A sampler of whole batches, which may be of any size.
        return [list(map(int, batch)) for batch in loader.batch_sampler or ()]
    if ranks > 1 and isinstance(loader.sampler, DistributedSampler):
        return torch.arange(len(loader.dataset))  # type: ignore[arg-type]
    return torch.tensor(list(map(int, loader.sampler)), dtype=torch.long)


def _is_indexed(loader: Any) -> bool:
    return (
        isinstance(loader, DataLoader)
        and type(loader).__iter__ is DataLoader.__iter__
        and not isinstance(loader.dataset, IterableDataset)
        and loader.batch_sampler is not None
    )


def plan(loader: Any, order: Any, rank: int, ranks: int, gather: Gather) -> Plan:
    if isinstance(order, Iterator):
        sized = isinstance(loader, Sized) and not isinstance(loader, DataLoader)
        return _stream(order, len(loader) if sized else None, rank, ranks, gather)
    orders = gather(order)
    if isinstance(order, Tensor):
        # Shuffling, padding and dropping the last batch all leave the set of samples to scan.
        groups = list(torch.cat(orders).unique().split(loader.batch_size))
    else:
        seen: set[int] = set()
        groups = []
        for batch in itertools.chain(*orders):
            groups.append(torch.tensor([i for i in dict.fromkeys(batch) if i not in seen]))
            seen.update(batch)
    mine = [group for group in groups if len(group)][rank::ranks]
    ordered = DataLoader(
        loader.dataset,
        batch_sampler=_Batches(mine),
        collate_fn=loader.collate_fn,
        num_workers=loader.num_workers,
        pin_memory=loader.pin_memory,
        timeout=loader.timeout,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
    )

    def batches() -> Iterator[tuple[Any, Tensor]]:
        yield from zip(ordered, mine, strict=True)

    return Plan(batches(), len(mine))


def _stream(
    stream: Iterator[Any], length: int | None, rank: int, ranks: int, gather: Gather
) -> Plan:
    """Ranks that all start with the same batch hold the same stream. Others are already sharded."""
    head = list(itertools.islice(stream, 1))
    dealt = ranks > 1 and len(set(gather(fingerprint(head)))) == 1
    batches: Iterator[Any] = itertools.chain(head, stream)
    if dealt:
        batches = itertools.islice(batches, rank, None, ranks)
        length = length and len(range(rank, length, ranks))
    return Plan(((batch, None) for batch in batches), length, dealt)
