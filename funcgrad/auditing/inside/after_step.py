"""Follows the script past the step, until it has cleared its gradients or has failed to."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from torch.optim import Optimizer

from funcgrad.auditing.inside.clipping import holds_gradient
from funcgrad.auditing.inside.model import Model, held_by
from funcgrad.auditing.messages import AfterStep
from funcgrad.pytorch.source import script_line
from funcgrad.report.tables import listing
from funcgrad.runs.finding import Finding

_PATIENCE = 8
"""Steps of other optimizers, during which one with gradients has to step. A critic takes 5."""


class Watch:
    def __init__(self, model: Model, stepped: set[int], held: set[int], ever: set[int]) -> None:
        """By their ids: the parameters of this step, of any optimizer, and of any step so far."""
        waiting, resting = held - ever, held - stepped
        self._resting = [name for name, p in model.params.items() if id(p) in resting]
        live = {name: p for name, p in model.params.items() if holds_gradient(p)}
        # The gradient of a tensor outside the modules may be a copy that is overwritten each time.
        own = {name: p for name, p in live.items() if name not in model.loose}
        self._stale = {name: p for name, p in own.items() if id(p) in stepped}
        self._idle = {k: p for k, p in live.items() if id(p) in waiting}
        self._added_to = False
        self._steps = 0
        self._faults: list[Finding] = []

    @property
    def is_over(self) -> bool:
        return not (self._stale or self._idle)

    def look(self) -> None:
        self._stale = {name: p for name, p in self._stale.items() if holds_gradient(p)}

    def note_backward(self) -> None:
        self._added_to = True

    def note_step(self, optimizer: Optimizer) -> None:
        held = set(map(id, held_by(optimizer)))
        stale = [name for name, p in self._stale.items() if id(p) in held]
        if stale and self._added_to:
            facts = {"names": stale}
            self._faults.append(Finding("grad_edited", script_line(), ("never cleared",), facts))
        self._stale = {name: p for name, p in self._stale.items() if name not in stale}
        self._idle = {name: p for name, p in self._idle.items() if id(p) not in held}
        self._steps += 1
        if self._steps == _PATIENCE:
            self.give_up_on_idle()
            self._stale = {}

    def give_up_on_idle(self) -> None:
        if self._idle:
            facts = {"names": list(self._idle), "steps": self._steps + 1}
            where = listing(list(self._idle))
            self._faults.append(Finding("not_optimized", where, ("never stepped",), facts))
        self._idle = {}

    def result(self, cut_short: str) -> AfterStep:
        why = "" if self.is_over else cut_short
        if self._resting and not why:
            why = f"the optimizer of {listing(self._resting)} has no part in it. Try another --step"
        return AfterStep(tuple(self._faults), why)


def unoptimized(
    model: Model, optimizers: Sequence[Optimizer], reached: Collection[str]
) -> list[Finding]:
    """`reached` are the parameters that have a gradient at the step."""
    held = {id(p) for optimizer in optimizers for p in held_by(optimizer)}
    orphans = [name for name in reached if id(model.params[name]) not in held]
    loose = {name: model.params[name] for name in model.params if name in model.loose}
    copied = sum(p.numel() for name, p in loose.items() if name in reached)
    if copied >= sum(model.params[name].numel() for name in orphans):
        orphans = []  # The optimizer steps master copies, to which the script hands the gradients.
    dropped = [name for name, p in loose.items() if p.requires_grad and name not in reached]
    claims = ["no optimizer"] * bool(orphans) + ["dropped"] * bool(dropped)
    if not claims:
        return []
    shapes = [str(tuple(loose[name].shape)) for name in dropped]
    facts = {"names": orphans, "shapes": shapes}
    return [Finding("not_optimized", listing(orphans or dropped), tuple(claims), facts)]
