"""Two routes on one model and batch, which can be run again and again from the same state."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from funcgrad.inputs.arguments import Route
from funcgrad.inputs.batch import private_copy, strided_like, tensors_in
from funcgrad.judge.measure import unit_roundoff
from funcgrad.judge.nudge import Nudge
from funcgrad.judge.recording import Recorder
from funcgrad.judge.replay import Widening, replaying
from funcgrad.pytorch.private import shares_memory
from funcgrad.state.preserve import preserved
from funcgrad.state.reach import reach
from funcgrad.state.stand_ins import stand_ins

SIDES = (0, 1)
Context = Callable[[], AbstractContextManager[Any]]
"""Makes an observer or an intervention, which is entered just around the route.

A replay that needs a recording runs twice, so an observer must start afresh each time it is made.
"""


@dataclass(frozen=True)
class Outcome:
    grads: dict[str, Tensor | None]
    unit: float
    """Unit roundoff of the working run: of the parameters, or of all that a replay saw."""
    leaked: bool
    """Whether the route reads constants that were rounded beforehand."""


@dataclass(frozen=True)
class Trial:
    model: nn.Module
    params: Mapping[str, Tensor]
    routes: tuple[Route, Route]
    batch: Any
    names: tuple[str, str] = ("route A", "route B")
    pieces: str = ""
    """What route B's backward passes are, where that is known: "micro-batches", "ranks"."""
    contexts: Sequence[Context] = ()
    """Interventions that hold for every run."""

    @property
    def dtype(self) -> torch.dtype:
        """The narrowest dtype among the parameters."""
        return max((p.dtype for p in self.params.values()), key=unit_roundoff)

    def run(
        self,
        side: int,
        dtype: torch.dtype | None = None,
        *contexts: Context,
        nudge: Nudge | None = None,
    ) -> Outcome:
        """The route's gradients: as the user would get them, or replayed in `dtype`."""
        everything = [*self.contexts, *contexts]
        widening = None if dtype is None else Widening(dtype)
        outcome = self._run(side, widening, everything, nudge)
        if widening is None or not widening.guessed:
            return outcome
        del outcome
        recorder = Recorder()
        self._run(side, None, [recorder.recording, *self.contexts], nudge)
        return self._run(side, Widening(widening.dtype, recorder), everything, nudge)

    def _run(
        self, side: int, widening: Widening | None, contexts: Sequence[Context], nudge: Nudge | None
    ) -> Outcome:
        with self.sandbox(widening, nudge) as batch:
            with ExitStack() as stack:
                for context in contexts:
                    stack.enter_context(context())
                self.routes[side](self.model, batch)
            found = {name: p.grad for name, p in self.params.items()}
            grads = {name: None if g is None else g.detach() for name, g in found.items()}
            del found
        for name, grad in grads.items():
            if grad is not None:
                grad = grad.to_dense()
                # The route may keep its own buffer in `.grad`, and fill it again on the next run.
                grads[name] = grad.clone() if shares_memory(grad) else grad
        if widening is None:
            return Outcome(grads, unit_roundoff(self.dtype), leaked=False)
        return Outcome(grads, unit_roundoff(widening.narrowest), widening.leaked)

    @contextmanager
    def sandbox(
        self, widening: Widening | None = None, nudge: Nudge | None = None
    ) -> Iterator[Any]:
        """Yields a copy of the batch, while the model holds copies and has no gradients."""
        found, working = reach(self.model, *self.routes), self.dtype
        plain = Tensor.clone if widening is None else widening.copy
        if widening is not None:
            known = {id(t) for t in (*self.model.parameters(), *tensors_in(self.batch))}
            widening.leaked = any(
                t.is_floating_point() and id(t) not in known for t in found.tensors
            )

        def own(tensor: Tensor) -> Tensor:
            copy = strided_like(tensor, plain(tensor.detach()))
            return copy.requires_grad_(tensor.requires_grad)

        data = [t for t in found.tensors if not isinstance(t, nn.Parameter)]
        dtypes = [t.dtype for t in (*tensors_in(self.batch), *data)]
        with preserved(found), stand_ins(found, plain), ExitStack() as stack:
            batch = private_copy(self.batch, own)
            if nudge is not None and nudge.data:
                for tensor, dtype in zip((*tensors_in(batch), *data), dtypes, strict=True):
                    nudge.apply_(tensor, dtype)
            elif nudge is not None:
                for tensor in (*tensors_in(batch), *self.params.values()):
                    nudge.apply_(tensor)
            if widening is not None:
                stack.enter_context(replaying(widening, working))
            yield batch
