"""The gradient of each loss of one forward pass."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from typing import Any

from torch import nn

from funcgrad.gradients.engine import check_options, first_that_works
from funcgrad.gradients.losses.backward_pass import retained_grads_kept
from funcgrad.gradients.losses.engines import Result, batched_rows, looped_rows, stateless_rows
from funcgrad.gradients.ordinary import ordinary_runs
from funcgrad.gradients.rows.result import Gradients
from funcgrad.inputs.arguments import LossFn, Names, require_function, trainable
from funcgrad.inputs.batch import private_copy, require_samples
from funcgrad.inputs.losses import Losses, separate_losses
from funcgrad.state.lazy import initialise_lazy
from funcgrad.state.preserve import preserved
from funcgrad.state.reach import reach
from funcgrad.state.stand_ins import backed_up


def per_loss_grads(
    model: nn.Module,
    loss_fn: LossFn,
    batch: Any,
    *,
    params: Names = None,
    chunk_size: int | None = None,
    engine: str = "auto",
) -> Gradients:
    """Row k is the gradient of the k-th loss that `loss_fn(model, batch)` returns.

    The losses come as a dict, a sequence or a 1-D tensor, all from one forward pass, so dropout
    and BatchNorm in training mode are fine. `chunk_size` bounds how many losses are pulled back at
    once. The other options are those of `per_sample_grads`.

    >>> import torch
    >>> model = nn.Linear(3, 1, bias=False)
    >>> def losses(m, x):
    ...     return {"up": m(x).sum(), "down": -m(x).sum()}
    >>> per_loss_grads(model, losses, torch.ones(1, 3)).cosines().round().tolist()
    [[1.0, -1.0], [-1.0, 1.0]]
    """
    require_function("loss_fn", loss_fn)
    chunk_size = check_options(engine, chunk_size)
    require_samples(batch)
    initialise_lazy(model, lambda: loss_fn(model, private_copy(batch)))
    selected = trainable(model, params)
    with preserved(reach(model, loss_fn)) as saved, ExitStack() as stack:

        @cache
        def ordinary() -> Losses | Exception:
            saved.random.restore()
            run = stack.enter_context(ordinary_runs(saved))
            stack.enter_context(run())
            try:
                return separate_losses(loss_fn(model, private_copy(batch)))
            except Exception as error:  # Kept, so that the forward pass is not run again.
                return error

        def losses() -> Losses:
            if isinstance(result := ordinary(), Exception):
                raise result
            return result

        engines: dict[str, Callable[[], Result]] = {
            "vmap": lambda: stateless_rows(
                model, loss_fn, batch, selected, saved.found, chunk_size
            ),
            "batched": lambda: batched_rows(losses(), selected, chunk_size),
            "loop": lambda: looped_rows(losses(), selected, saved.found.tensors, engine == "vmap"),
        }
        result, ran = first_that_works(engines, engine, model, "per_loss_grads")
    return Gradients(*result, ran, part="loss")


def grads_of(
    losses: Any,
    model: nn.Module,
    *,
    params: Names = None,
    chunk_size: int | None = None,
    engine: str = "auto",
) -> Gradients:
    """Row k is the gradient of the k-th of `losses`, tensors that are still on their graph.

    It runs no forward pass and writes no `.grad`, and the graph stays usable for `backward()`.
    Finding the tensors with `retain_grad()`, to keep their `.grad`, takes tens of milliseconds.

    >>> import torch
    >>> model = nn.Linear(3, 1)
    >>> out = model(torch.ones(2, 3))
    >>> grads_of({"sum": out.sum(), "mean": out.mean()}, model).norms().tolist()
    [4.0, 2.0]
    """
    with retained_grads_kept():
        return rows_on_graph(losses, model, params, chunk_size, engine)


def rows_on_graph(
    losses: Any, model: nn.Module, params: Names, chunk_size: int | None, engine: str
) -> Gradients:
    """`grads_of` for a graph that nobody else will look at."""
    chunk_size = check_options(engine, chunk_size)
    selected = trainable(model, params)
    found = reach(model)
    buffers = [t for t in found.tensors if not t.requires_grad and not isinstance(t, nn.Parameter)]
    # Checkpoints run parts of the forward pass again, and those update running statistics.
    with preserved(found), backed_up(buffers):
        separate = separate_losses(losses)
        engines: dict[str, Callable[[], Result]] = {
            "batched": lambda: batched_rows(separate, selected, chunk_size),
            "loop": lambda: looped_rows(separate, selected, found.tensors, engine == "vmap"),
        }
        result, ran = first_that_works(engines, engine, model, "grads_of")
    return Gradients(*result, ran, part="loss")
