"""One attempt at the audited step, under the replay. A GradScaler may ask for several."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from funcgrad.auditing.inputs import Inputs
from funcgrad.auditing.inside.generation import Generation
from funcgrad.auditing.inside.model import Model
from funcgrad.inputs.batch import tensors_in
from funcgrad.pytorch.private import local_tensor, transform_level, unobserved
from funcgrad.replay.mode import Hook
from funcgrad.replay.session import Session
from funcgrad.runs.request import Request
from funcgrad.runs.run import Run
from funcgrad.state.randomness import RandomState


class Attempt:
    def __init__(self, request: Request, model: Model, hooks: Sequence[Hook]) -> None:
        self.session = Session(request, model.module, model.params)
        self.session.steps.first_steps_count = True
        self.inputs = Inputs()
        self.passes = 0
        self.python_draws = False
        self.is_sound = True
        """Whether the losses are finite, and what `.grad` held before the step."""
        self._first: nn.Module | None = None
        self._random: RandomState | None = None
        self._generation = Generation(self.session.context)
        self.session.__enter__()
        self.session.context.mode.add(self._generation)
        for hook in hooks:  # Outside the interventions, to see the ops as the script calls them.
            self.session.context.mode.add(hook)

    def close(self) -> None:
        self.session.__exit__(None, None, None)

    def note_call(self, module: nn.Module, arguments: Any) -> None:
        """The first module that runs with gradients on is given the samples."""
        self._generation.note_call()
        with unobserved():
            tensors = [local_tensor(t) for t in tensors_in(arguments)]
            tensors = [t for t in tensors if t.layout == torch.strided and not t.is_nested]
        if not tensors or not torch.is_grad_enabled() or transform_level():
            return
        self._first = module if self._first is None else self._first
        self._random = self._random or RandomState()
        # A slice of a Sequential is a new module each time.
        if _innermost(module) is _innermost(self._first):
            with unobserved():
                self.inputs.note(_most_telling(tensors))

    def note_backward(self, roots: Any, accumulates: bool) -> None:
        params = () if self.passes else self.session.context.params.values()
        self.passes += accumulates
        self._note_draws()
        if transform_level():
            return
        with unobserved():
            stale = [p.grad for p in params if p.grad is not None and not p.grad.is_sparse]
            tensors = map(local_tensor, [*tensors_in(roots), *stale])
            self.is_sound &= all(bool(tensor.isfinite().all()) for tensor in tensors)

    def take_as_exact(self, storages: Any) -> None:
        """Samples are given, not rounded constants of the script."""
        shadows = self.session.context.shadows
        if shadows is None:
            return
        for storage in storages:
            shadows.take_as_given(storage)

    @contextmanager
    def fetching(self) -> Iterator[None]:
        """A data set's draws follow its samples."""
        self._note_draws()
        try:
            yield
        finally:
            self._random = self._random and RandomState()

    def result(self, held: set[int]) -> Run:
        """Without the parameters of models that take no part in the step."""
        run, params = self.session.result(), self.session.context.params
        names = [k for k, grad in run.grads.items() if grad is not None or id(params[k]) in held]
        return run.renamed({name: name for name in names}, names)

    def _note_draws(self) -> None:
        self.python_draws |= self._random is not None and self._random.python_moved()


def _most_telling(tensors: list[Tensor]) -> Tensor:
    """Not a mask: the first that holds more than two values."""
    for tensor in tensors:
        if not tensor.is_complex() and len(tensor.flatten()[:4096].unique()) > 2:
            return tensor
    return tensors[0]


def _innermost(module: nn.Module) -> nn.Module:
    child = next(module.children(), None)
    return module if child is None else _innermost(child)
