"""Passes a few numbers between the ranks' watches, through the process group's store.

A collective would hang the training if one rank's watch had failed, or had never begun. Here a
rank that stops says so, and one that stays silent costs the others a single wait.
"""

from __future__ import annotations

import pickle
import time
from contextlib import suppress
from itertools import count
from typing import Any, TypeVar

import torch.distributed as dist

from funcgrad.pytorch.registry import TorchName
from funcgrad.record.weights import has_other_ranks

T = TypeVar("T")
_STORE = TorchName(
    "torch.distributed.distributed_c10d._get_default_store", needed_for="watching several ranks"
)
_PATIENCE = 60.0
"""In seconds. The ranks have just met in their backward pass."""
_numbers = count()


class Exchange:
    def __init__(self) -> None:
        self.rank = 0
        self.alone_because = ""
        self._watch, self._round = next(_numbers), 0

    def _key(self, round: int, rank: int) -> str:
        return f"funcgrad/watch/{self._watch}/{round}/{rank}"

    def gather(self, topic: str, value: T) -> list[T]:
        """Every rank's value, or only this one's once the others are lost."""
        if self.alone_because or not has_other_ranks():
            return [value]
        store, self.rank = _STORE(), dist.get_rank()
        self._round += 1
        store.set(self._key(self._round, self.rank), pickle.dumps((topic, value)))
        keys = [self._key(self._round, rank) for rank in range(dist.get_world_size())]
        if not _arrive(store, keys):
            return self._go_on_alone("another rank is not watched, or has stopped", value)
        messages = [pickle.loads(message) for message in store.multi_get(keys)]
        if any(theirs != topic for theirs, _ in messages):
            return self._go_on_alone("another rank's watch has ended, or is at another step", value)
        if self._round > 1:  # All have read it, or they would not be in this round.
            store.delete_key(self._key(self._round - 1, self.rank))
        return [theirs for _, theirs in messages]

    def _go_on_alone(self, reason: str, value: T) -> list[T]:
        self.leave()
        self.alone_because = reason
        return [value]

    def leave(self) -> None:
        if has_other_ranks() and not self.alone_because:
            self.alone_because = "this rank's watch has ended"
            with suppress(RuntimeError):  # The rank that holds the store may be gone.
                _STORE().set(self._key(self._round + 1, dist.get_rank()), pickle.dumps(("", None)))


def _arrive(store: Any, keys: list[str]) -> bool:
    """The store's own wait would print to the user's terminal when it gives up."""
    start = time.monotonic()
    while not store.check(keys):
        waited = time.monotonic() - start
        if waited > _PATIENCE:
            return False
        time.sleep(min(0.05, 1e-4 + waited / 10))
    return True
