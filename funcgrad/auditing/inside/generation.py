"""Text that a step samples from its model, as reinforcement learning does.

With constant draws all of a prompt's completions would be alike, and their advantages zero.
"""

from __future__ import annotations

from typing import Any

import torch

from funcgrad.pytorch.dispatch import Op, Proceed
from funcgrad.replay.context import RunContext


class Generation:
    """In a loop of module calls without gradients, tokens are drawn alike in every run."""

    def __init__(self, context: RunContext) -> None:
        self._context, self._calls = context, 0
        self._generator = torch.Generator().manual_seed(0)

    def note_call(self) -> None:
        self._calls = 0 if torch.is_grad_enabled() else self._calls + 1

    def __call__(self, op: Op, proceed: Proceed) -> Any:
        result = proceed(op)
        if op.name != "multinomial" or self._calls < 2 or result.shape[-1] > 1:
            return result
        totals = self._context.exact(op.args[0]).cpu().double().cumsum(-1)
        shares = torch.rand(result.shape, generator=self._generator, device="cpu")
        return result.copy_(torch.searchsorted(totals, shares * totals[..., -1:]))
