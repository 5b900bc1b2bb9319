"""Records the samples that DataLoaders fetch, and puts others in their place.

Workers still load and augment, but hand back their samples as bytes. The script's own process
collates them, so a sample keeps its augmentation wherever it is dealt.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch.utils.data import get_worker_info

from funcgrad.auditing.folder import Store
from funcgrad.auditing.messages import Batch, Feed, Sample, Slot
from funcgrad.auditing.samples import form_of, pack, size_of, unpack
from funcgrad.pytorch.private import loaders_intercepted, unobserved

_BACKLOG = 2**29
"""Bytes that a pass may deliver without a backward pass. Beyond that it is a validation."""


@dataclass
class _Packed:
    samples: list[bytes]
    ready_made: bool


def _pack_samples(collate: Callable[[Any], Any], batched: bool, fetched: Any) -> Any:
    ready_made = not (batched and isinstance(fetched, list))
    try:
        return _Packed([pack(s) for s in ([fetched] if ready_made else fetched)], ready_made)
    except Exception:  # Whatever cannot be pickled goes its usual way.
        return collate(fetched)


def _collated(loader: Any, packed: _Packed) -> Any:
    samples = [unpack(data) for data in packed.samples]
    return loader.collate_fn(samples[0] if packed.ready_made else samples)


@dataclass
class Loop:
    """One pass over a DataLoader."""

    number: int
    loader: Any
    delivered: int = 0
    exhausted: bool = False
    backlog: int = 0
    kept: dict[int, _Packed] = field(default_factory=dict)
    at_backward: list[int] = field(default_factory=list)
    """How many batches it had delivered at each backward pass since it began."""


class Loaders:
    def __init__(
        self, store: Store, feed: Callable[[], Feed], on_batch: Callable[[Slot, Any], None]
    ) -> None:
        self.loops: list[Loop] = []
        self.keeps = False
        self.around_fetch: Callable[[], AbstractContextManager[Any]] = _untouched
        self.on_unfit: Callable[[Exception], None] = lambda error: None
        """Called if the collator refuses samples that were put in the place of its own."""
        self._store, self._feed, self._on_batch = store, feed, on_batch
        self._thread = threading.local()

    def intercepting(self) -> AbstractContextManager[None]:
        return loaders_intercepted(
            lambda loader: partial(_pack_samples, loader.collate_fn, loader.batched), self._deliver
        )

    @property
    def is_fetching(self) -> bool:
        return getattr(self._thread, "fetching", False) or get_worker_info() is not None

    def note_backward(self) -> None:
        for loop in self.loops:
            loop.backlog = 0
            if not loop.exhausted or loop is self.loops[-1] or loop.at_backward:
                loop.at_backward.append(loop.delivered)

    def drop(self, slots: Iterable[Slot]) -> None:
        for slot in slots:
            self.loops[slot.loop].kept.pop(slot.number, None)

    def stored(self, slot: Slot, stream: tuple[int, int]) -> Batch | None:
        packed = self.loops[slot.loop].kept.get(slot.number)
        if packed is None:
            return None
        samples = []
        for data in packed.samples:
            sample = unpack(data)
            samples.append(Sample(self._store.put(data), size_of(sample), form_of(sample)))
        return Batch(slot, stream, tuple(samples), packed.ready_made)

    def collates_at_random(self, slot: Slot) -> bool:
        loop = self.loops[slot.loop]
        self._thread.fetching = True
        try:
            again = [_collated(loop.loader, loop.kept[slot.number]) for _ in range(3)]
            return len(set(map(pack, again))) > 1
        except Exception:  # A batch that cannot be pickled cannot be compared.
            return False
        finally:
            self._thread.fetching = False

    def _deliver(self, loader: Any, begins: bool, fetch: Callable[[], Any]) -> Any:
        if self.is_fetching:  # A data set that reads a loader of its own.
            fetched = fetch()
            return _collated(loader, fetched) if isinstance(fetched, _Packed) else fetched
        if begins or not hasattr(loader, "loop"):
            loader.loop = Loop(len(self.loops), loader)
            self.loops.append(loader.loop)
        loop = loader.loop
        slot = Slot(loop.number, loop.delivered)
        self._thread.fetching = True
        try:
            with self.around_fetch(), _untouched():
                batch = self._batch(loop, slot, fetch())
        except StopIteration:
            loop.exhausted = True
            raise
        finally:
            self._thread.fetching = False
        loop.delivered += 1
        self._on_batch(slot, batch)
        return batch

    def _batch(self, loop: Loop, slot: Slot, fetched: Any) -> Any:
        if not isinstance(fetched, _Packed):
            return fetched
        given = self._feed().get(slot)
        if given is not None:
            fetched = _Packed([self._store.get(s.key) for s in given], fetched.ready_made)
        if self.keeps and loop.backlog < _BACKLOG:
            loop.kept[slot.number] = fetched
            loop.backlog += sum(map(len, fetched.samples))
        try:
            return _collated(loop.loader, fetched)
        except Exception as error:
            if given is not None:
                self.on_unfit(error)
            raise


@contextmanager
def _untouched() -> Iterator[None]:
    """Loading is no part of the step: it keeps its random numbers and its precision."""
    differentiates = torch.is_grad_enabled()
    with unobserved(), torch.set_grad_enabled(differentiates):
        yield
