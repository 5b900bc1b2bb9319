"""What only the first start has to learn about the step."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from torch.optim import Optimizer

from funcgrad.auditing.inside.after_step import unoptimized
from funcgrad.auditing.inside.clipping import Clipping
from funcgrad.auditing.inside.flow import Flow
from funcgrad.auditing.inside.loaders import Loaders
from funcgrad.auditing.inside.model import Model
from funcgrad.auditing.messages import Piece, Survey
from funcgrad.pytorch.private import unobserved
from funcgrad.replay.draws import is_dropout, is_random, is_shuffle
from funcgrad.replay.mode import Mode, Op, Proceed

_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "convolution"}


class FirstRun:
    def __init__(self, loaders: Loaders) -> None:
        self._loaders = loaders
        loaders.keeps = True
        self.flow, self.clipping = Flow(loaders), Clipping()
        self.weights: dict[str, Piece] = {}
        self.mode = Mode()
        """Entered a step early, to follow prefetched batches to their device."""
        self.mode.add(self.flow)
        self.reenters = False
        self._computed_in: dict[str, None] = {}
        self._communicates = self._drops = self._draws = self._calmed = False

    def __call__(self, op: Op, proceed: Proceed) -> Any:
        """A hook for the ops of the step itself."""
        self._communicates |= "c10d" in op.func.namespace
        if is_random(op):
            self._drops |= is_dropout(op)
            picks = is_shuffle(op) or "randint" in op.name
            self._draws |= not (is_dropout(op) or picks)
            self._calmed |= (
                bool(self._loaders.loops) and not is_dropout(op) and op.name != "random_"
            )
        if op.name in _PRODUCTS:
            self._computed_in[_name(op.args[0].dtype)] = None
        return self.clipping(op, proceed)

    def survey(
        self, model: Model, optimizers: Sequence[Optimizer], reached: Collection[str], skips: int
    ) -> Survey:
        with unobserved():
            batches = self.flow.batches()
            at_random = any(self._loaders.collates_at_random(batch.slot) for batch in batches[:4])
        obstacle = "random collator" if at_random else ""
        if not batches:
            obstacle = "untraced" if self._loaders.loops else "no loader"
        return Survey(
            tuple(batches),
            obstacle,
            self.weights,
            skips,
            tuple(dict.fromkeys(_name(p.dtype) for p in model.params.values())),
            tuple(self._computed_in),
            self.clipping.scale,
            self._communicates,
            self._drops,
            self._draws,
            self._calmed,
            self.reenters,
            model.is_replicated,
            (*self.clipping.faults.values(), *unoptimized(model, optimizers, reached)),
        )


def _name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")
