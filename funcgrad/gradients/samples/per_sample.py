"""The gradient of each sample's loss."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from funcgrad.gradients.buffers import watched_buffers
from funcgrad.gradients.caches import rewind
from funcgrad.gradients.engine import (
    Engine,
    NeedsLoop,
    Unsupported,
    check_options,
    first_that_works,
)
from funcgrad.gradients.losses.backward_pass import gradient_of, write_row
from funcgrad.gradients.ordinary import dense_result, ordinary_runs
from funcgrad.gradients.repeats import preserved_but_for_draws, warn_of_repeats
from funcgrad.gradients.rows.base import Rows
from funcgrad.gradients.rows.dense import DenseRows
from funcgrad.gradients.rows.factored import FactoredRows
from funcgrad.gradients.rows.result import Gradients
from funcgrad.gradients.samples.chunks import Result
from funcgrad.gradients.samples.draws import SEEDED, Draws
from funcgrad.gradients.samples.obstacles import (
    Obstacles,
    describe,
    next_obstacle,
)
from funcgrad.gradients.samples.one_pass.engine import OnePass
from funcgrad.gradients.samples.plan import Plan, plan_for
from funcgrad.gradients.samples.vmap import VectorizedPass
from funcgrad.gradients.stateless_mode import refuse_scripted
from funcgrad.inputs.arguments import LossFn, Names, require_flag, require_function, trainable
from funcgrad.inputs.batch import count_samples, private_copy, take
from funcgrad.inputs.losses import LossError, constant_loss, total_loss
from funcgrad.pytorch.modules import BatchNorm
from funcgrad.pytorch.source import describe_error, module_label
from funcgrad.state.interrupts import interruptible
from funcgrad.state.lazy import initialise_lazy
from funcgrad.state.memory import TooLargeError, is_out_of_memory
from funcgrad.state.preserve import Saved
from funcgrad.state.randomness import RandomState
from funcgrad.state.reach import reach

_MAX_OBSTACLES = 6


@interruptible
def per_sample_grads(
    model: nn.Module,
    loss_fn: LossFn,
    batch: Any,
    *,
    params: Names = None,
    chunk_size: int | None = None,
    engine: str = "auto",
    advance_rng: bool = False,
    advance_buffers: bool = False,
) -> Gradients:
    """Row i is the gradient of `loss_fn(model, sample_i)`, with sample i as a batch of one.

    If `loss_fn` returns several losses they are added. `params` selects parameters by name or
    glob. `chunk_size` bounds how many samples run at once; by default a memory budget does.
    `engine="auto"` vectorizes where that is right, and otherwise loops and warns once. BatchNorm
    in training mode is refused, because its samples have no gradients of their own. An empty
    batch has no rows.

    The random state is put back, so the next call draws the same dropout masks. In a training
    loop pass `advance_rng=True`, which leaves it advanced as a forward pass does. Buffers are put
    back too. `advance_buffers=True` leaves them as a forward pass on the whole batch does, and for
    a model with buffers it costs that pass.

    >>> model = nn.Linear(3, 1)
    >>> grads = per_sample_grads(model, lambda m, x: m(x).sum(), torch.ones(5, 3))
    >>> grads["weight"].shape, grads.norms().tolist()
    (torch.Size([5, 1, 3]), [2.0, 2.0, 2.0, 2.0, 2.0])
    """
    require_flag("advance_rng", advance_rng)
    require_flag("advance_buffers", advance_buffers)
    with sample_session(model, loss_fn, batch, params, chunk_size, engine, advance_rng) as session:
        buffers = watched_buffers(model, session.saved.found.modules, advance_rng, advance_buffers)
        if buffers.owners:
            reading = replace(session, loss_fn=buffers.reading(loss_fn))
            if advance_buffers:
                reading.run_forward(batch)
            else:
                session = reading
        grads = session.rows(batch)
        seeded = grads.engine.reason.startswith(SEEDED)
        vectorized = grads.engine.name != "loop"  # Then Python and NumPy drew nothing.
        drawn = [] if advance_rng or seeded else session.saved.random.moved(vectorized)
    warn_of_repeats("per_sample_grads", model, session.params, batch, drawn)
    if advance_buffers:
        buffers.advance()
    else:
        buffers.warn_if_put_back("per_sample_grads", model)
    return grads


@contextmanager
def sample_session(
    model: nn.Module,
    loss_fn: LossFn,
    first: Any,
    params: Names,
    chunk_size: int | None,
    engine: str,
    advance_rng: bool = False,
) -> Iterator[Session]:
    """Random numbers run on from batch to batch."""
    require_function("loss_fn", loss_fn)
    chunk_size = check_options(engine, chunk_size)
    initialise_lazy(model, lambda: loss_fn(model, private_copy(first)))
    selected = trainable(model, params)
    found = reach(model, loss_fn)
    plan = plan_for(found.modules, loss_fn, selected)
    with (
        _refusing_batch_statistics(model, found.modules),
        preserved_but_for_draws(found, advance_rng) as saved,
    ):
        yield Session(model, loss_fn, selected, chunk_size, engine, saved, plan)


@dataclass(frozen=True)
class Session:
    model: nn.Module
    loss_fn: LossFn
    params: Mapping[str, Tensor]
    chunk_size: int | None
    engine: str
    saved: Saved
    plan: Plan

    def run_forward(self, batch: object) -> None:
        """One ordinary forward pass on the whole batch, which is then undone."""
        if count_samples(batch, allow_empty=True):
            with ordinary_runs(self.saved) as run, run():
                self.loss_fn(self.model, private_copy(batch))
            rewind(self.saved)
            self.saved.random.restore()

    def rows(self, batch: Any, one_of_many: bool = False) -> Gradients:
        n, saved = count_samples(batch, allow_empty=True), self.saved
        if not n:
            return _no_rows(self.params, self.engine)
        random_state = saved.random
        if one_of_many:
            rewind(saved)
            random_state = RandomState(saved.found.generators)
        # It is kept only if the call succeeds: the user's own error says nothing of the engines.
        learned = Plan(self.plan.refusal, dict(self.plan.obstacles))
        if self.engine != "auto":
            learned = Plan(f"engine={self.engine!r} was asked for")

        def loop() -> Result:
            random_state.restore()
            # For engine="vmap" one sample is enough to tell the user's errors from the engine's.
            count = 1 if self.engine == "vmap" else n
            rows, losses, connected = _loop(
                self.model, self.loss_fn, self.params, saved, batch, n, count
            )
            if not (connected or one_of_many):
                raise constant_loss()
            return rows, losses

        vectorized = partial(self._vectorized, batch, n, random_state, learned)
        engines: dict[str, Callable[[], Result]] = {"vmap": vectorized, "loop": loop}
        (rows, losses), ran = first_that_works(engines, self.engine, self.model, "per_sample_grads")
        if self.engine == "auto":
            self.plan.refusal = learned.refusal
        if ran.name == "vmap" and not learned.refusal:
            ran = Engine("vmap", one_pass=True)
        elif ran.name == "vmap" and learned.obstacles:
            self.plan.obstacles = learned.obstacles
            ran = Engine("mixed", describe(learned.obstacles))
        return Gradients(rows, tuple(range(n)), losses, ran, "sample", self.params)

    def _vectorized(
        self, batch: object, n: int, random_state: RandomState, learned: Plan
    ) -> Result:
        refuse_scripted(self.saved.found.modules)
        if not learned.refusal:
            try:
                with Draws(random_state) as draws:
                    engine = OnePass(self.model, self.loss_fn, self.params, self.saved, draws)
                    return engine.run(batch, n, self.chunk_size, self.plan.one_pass_footprints)
            except (LossError, TooLargeError):
                raise
            except (Exception, Unsupported) as error:
                learned.refusal = describe_error(error)
            rewind(self.saved)
            random_state.restore()
        return self._general(batch, n, random_state, learned.obstacles)

    def _general(
        self, batch: Any, n: int, random_state: RandomState, obstacles: Obstacles
    ) -> Result:
        """Each failure adds the part that was running to `obstacles`, until the rest runs."""
        first = None
        while True:
            try:
                with Draws(random_state) as draws:
                    known = self.model, self.loss_fn, self.params, self.saved, obstacles, draws
                    footprints = self.plan.vmap_footprints
                    return VectorizedPass(*known).run(batch, n, self.chunk_size, footprints)
            except (LossError, TooLargeError, NeedsLoop):
                raise
            except (Exception, Unsupported) as error:
                if self.engine == "vmap" or is_out_of_memory(error):
                    raise
                reason = str(error) if isinstance(error, Unsupported) else describe_error(error)
                part = next_obstacle(error, self.model, obstacles)
            first = first or reason
            if part is None or len(obstacles) == _MAX_OBSTACLES:
                raise Unsupported(first)
            obstacles[part] = reason
            rewind(self.saved)
            random_state.restore()


def _no_rows(params: Mapping[str, Tensor], engine: str) -> Gradients:
    rows: dict[str, Rows] = {name: FactoredRows([], 0, p) for name, p in params.items()}
    first = next(iter(params.values()))
    losses = torch.zeros(0, dtype=first.dtype.to_real(), device=first.device)
    ran = Engine("loop" if engine == "loop" else "vmap")
    return Gradients(rows, (), losses, ran, "sample", params)


def _loop(
    model: nn.Module,
    loss_fn: LossFn,
    params: Mapping[str, Tensor],
    saved: Saved,
    batch: Any,
    n: int,
    count: int,
) -> tuple[dict[str, Rows], Tensor, bool]:
    """The first `count` rows and losses, and whether any loss reached a parameter."""
    rows, losses, connected = dense_result(params, count), [], False
    with ordinary_runs(saved) as run:
        for i in range(count):
            with run():
                loss = total_loss(loss_fn(model, private_copy(take(batch, n, range(i, i + 1)))))
                gradient: list[Tensor | None] = [None] * len(params)
                if loss.requires_grad:  # A branch may give one sample a constant loss.
                    gradient = gradient_of(loss, list(params.values()), saved.found.tensors)
                    connected = connected or any(g is not None for g in gradient)
                write_row(rows.values(), i, gradient)
                losses.append(loss.detach().clone())
    dense: dict[str, Rows] = {name: DenseRows(tensor) for name, tensor in rows.items()}
    return dense, torch.stack(losses), connected


@contextmanager
def _refusing_batch_statistics(model: nn.Module, modules: list[nn.Module]) -> Iterator[None]:
    def refuse(name: str, module: nn.Module, *_: Any) -> None:
        if not module.training:  # The loss may switch the mode itself.
            return
        raise LossError(
            f"{module_label(name, module)} is BatchNorm in training mode: it mixes the samples, so "
            "a sample has no gradient of its own. Call model.eval() to use the running statistics "
            "(with a cuDNN RNN, which has no backward pass then, call it on BatchNorm alone), "
            'or use per_loss_grads with reduction="none" for the rows of the real batch.'
        )

    if not any(isinstance(module, BatchNorm) for module in modules):
        yield
        return
    with ExitStack() as stack:
        for name, module in model.named_modules():
            if isinstance(module, BatchNorm):
                stack.enter_context(module.register_forward_pre_hook(partial(refuse, name)))
        yield
