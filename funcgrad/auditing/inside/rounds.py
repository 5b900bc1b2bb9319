"""What one step is, where there are several optimizers."""

from __future__ import annotations

from collections.abc import Sequence

from torch.optim import Optimizer

from funcgrad.auditing.inside.model import held_by


class Round:
    """It ends when every optimizer has stepped, or else when one of them steps again."""

    def __init__(self, awaited: set[int] | None = None) -> None:
        """`awaited` are the ids of the parameters that the round before has stepped."""
        self.steps = 0
        self.is_void = False
        """Whether a GradScaler turned one of its steps down."""
        self.stepped: set[int] = set()
        self._awaited = awaited

    def ends_with(self, optimizer: Optimizer, optimizers: Sequence[Optimizer]) -> bool:
        own = set(map(id, held_by(optimizer)))
        is_repeat = own <= self.stepped
        self.stepped |= own
        self.steps += 1
        awaited = self._awaited or {id(p) for other in optimizers for p in held_by(other)}
        return is_repeat or awaited <= self.stepped
