"""Which rank this process is."""

from __future__ import annotations

import torch.distributed as dist


class Rank:
    """It remembers, since a script may have left its process group by the time it ends."""

    def __init__(self) -> None:
        self._known = 0, 1

    def _look(self) -> tuple[int, int]:
        if dist.is_available() and dist.is_initialized():
            self._known = dist.get_rank(), dist.get_world_size()
        return self._known

    @property
    def number(self) -> int:
        return self._look()[0]

    @property
    def size(self) -> int:
        return self._look()[1]

    @property
    def name(self) -> str:
        """That of its files, from which the audit learns how many to wait for."""
        return f"{self.number:06}-of-{self.size}"
