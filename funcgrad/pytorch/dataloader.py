"""The private side of `DataLoader`: its iterators, through which an audit regroups the samples."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

from funcgrad.pytorch.registry import TorchAttribute, TorchName

_FEATURE, _ITERATOR = "following a DataLoader", "torch.utils.data.dataloader._BaseDataLoaderIter"
_START = TorchName(f"{_ITERATOR}.__init__", needed_for=_FEATURE)
_ADVANCE = TorchName(f"{_ITERATOR}.__next__", needed_for=_FEATURE)
_COLLATE = TorchAttribute(f"{_ITERATOR}._collate_fn", needed_for=_FEATURE)
_BATCHED = TorchAttribute(f"{_ITERATOR}._auto_collation", needed_for=_FEATURE)
_YIELDED = TorchAttribute(f"{_ITERATOR}._num_yielded", needed_for=_FEATURE)


@contextmanager
def loaders_intercepted(
    collator: Callable[[Any], Any], deliver: Callable[[Any, bool, Callable[[], Any]], Any]
) -> Iterator[None]:
    """Every DataLoader collates with `collator(loader)`, and hands out what `deliver` returns.

    That is called with the loader, whether a pass over it begins, and the original fetch. Both get
    a stand-in for the loader, with its `dataset`, its `collate_fn`, and whether it is `batched`.
    """

    def starting(start: Callable[..., None], iterator: Any, loader: Any) -> None:
        start(iterator, loader)
        iterator._intercepted = SimpleNamespace(
            dataset=loader.dataset, collate_fn=_COLLATE.of(iterator), batched=_BATCHED.of(iterator)
        )
        _COLLATE.set(iterator, collator(iterator._intercepted))

    def advancing(advance: Callable[[Any], Any], iterator: Any) -> Any:
        if not hasattr(iterator, "_intercepted"):
            return advance(iterator)
        begins = not _YIELDED.of(iterator)
        return deliver(iterator._intercepted, begins, partial(advance, iterator))

    with _START.wrapped(starting), _ADVANCE.wrapped(advancing):
        yield
