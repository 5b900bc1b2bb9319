"""The private side of `DataLoader`: its iterators, through which an audit regroups the samples."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

from torch.utils.data import RandomSampler

from funcgrad.pytorch.registry import TorchAttribute, TorchName

_FEATURE, _ITERATOR = "following a DataLoader", "torch.utils.data.dataloader._BaseDataLoaderIter"
_START = TorchName(f"{_ITERATOR}.__init__", needed_for=_FEATURE)
_ADVANCE = TorchName(f"{_ITERATOR}.__next__", needed_for=_FEATURE)
_NEXT_INDEX = TorchName(f"{_ITERATOR}._next_index", needed_for=_FEATURE)
_COLLATE = TorchAttribute(f"{_ITERATOR}._collate_fn", needed_for=_FEATURE)
_BATCHED = TorchAttribute(f"{_ITERATOR}._auto_collation", needed_for=_FEATURE)
_YIELDED = TorchAttribute(f"{_ITERATOR}._num_yielded", needed_for=_FEATURE)


@contextmanager
def loaders_intercepted(
    collator: Callable[[Any], Any], deliver: Callable[[Any, bool, Callable[[], Any]], Any]
) -> Iterator[None]:
    """Every DataLoader collates with `collator(loader)`, and hands out what `deliver` returns.

    That is called with the loader, whether a pass over it begins, and the original fetch. Both get
    a stand-in for the loader, with its `dataset`, `collate_fn` and `workers`, whether it is
    `batched` and `shuffles`, and the `indices` of the batches that it has yet to deliver.
    """

    def starting(start: Callable[..., None], iterator: Any, loader: Any) -> None:
        start(iterator, loader)
        iterator._intercepted = SimpleNamespace(
            dataset=loader.dataset,
            collate_fn=_COLLATE.of(iterator),
            batched=_BATCHED.of(iterator),
            workers=loader.num_workers,
            shuffles=_shuffles(loader),
            indices=deque(),
        )
        _COLLATE.set(iterator, collator(iterator._intercepted))

    def advancing(advance: Callable[[Any], Any], iterator: object) -> object:
        if not hasattr(iterator, "_intercepted"):
            return advance(iterator)
        begins = not _YIELDED.of(iterator)
        return deliver(iterator._intercepted, begins, partial(advance, iterator))

    def indexing(next_index: Callable[[Any], Any], iterator: object) -> object:
        indices = next_index(iterator)
        if hasattr(iterator, "_intercepted"):
            iterator._intercepted.indices.append(indices)
        return indices

    with _START.wrapped(starting), _ADVANCE.wrapped(advancing), _NEXT_INDEX.wrapped(indexing):
        yield


def _shuffles(loader: object) -> bool:
    """fastai hands the iterators an object of its own, which has no samplers."""
    batches = getattr(loader, "batch_sampler", None)
    samplers = getattr(loader, "sampler", None), getattr(batches, "sampler", None)
    return any(
        isinstance(s, RandomSampler) or getattr(s, "shuffle", None) is True for s in samplers
    )
