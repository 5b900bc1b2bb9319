"""A sample's result depends on the other samples, and the routes group them differently."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from funcgrad.causes.forward import first_difference
from funcgrad.causes.influence import (
    Run,
    change_of_others,
    influence_of,
    influences_differ,
    spreads,
)
from funcgrad.causes.inquiry import Inquiry
from funcgrad.inputs.batch import count_samples, map_tensors, take, tensors_in
from funcgrad.judge.nudge import Nudge
from funcgrad.judge.trial import SIDES, Context, Trial
from funcgrad.pytorch.private import BatchNorm
from funcgrad.report.data import Cause

_GATHER = (
    "Compute this step on the whole batch in both routes, for example by gathering its inputs."
)


class _Experiment:
    """Changes sample 0, and watches the others in one route."""

    def __init__(self, inquiry: Inquiry, side: int, sizes: list[list[int]]) -> None:
        self._inquiry, self._trial, self._tolerance = inquiry, inquiry.trial, inquiry.tolerance
        self._side, self._group, self._n = side, sizes[side][0], count_samples(self._trial.batch)
        self._resized = set(sizes[0]) != set(sizes[1])

    def _run(self, batch: Any, *contexts: Context, other: bool = False) -> Run:
        side = 1 - self._side if other else self._side
        return Run(replace(self._trial, batch=batch), side, self._inquiry.dtype, *contexts)

    @cached_property
    def _before(self) -> Run:
        return self._run(self._trial.batch)

    @cached_property
    def _other(self) -> Run:
        return self._run(self._trial.batch, other=True)

    def where(self) -> str:
        """The first module that joins the samples, or the loss, or an empty string."""
        found = (self._in_a_module(batch) or self._in_the_loss(batch) for batch in self._batches())
        return next(filter(None, found), "")

    def _batches(self) -> Iterator[Any]:
        n, batch = self._n, self._trial.batch
        for donor in range(n - 1, 0, -max(1, n // 5)):  # Some may be too like sample 0 to tell.
            yield take(batch, n, [donor, *range(1, n)])
        first, *others = tensors_in(batch)
        if first.ndim and _is_measured(first):  # Only an outlier moves a maximum over the batch.
            outlier = torch.cat([16 * first[:1], first[1:]]).detach()
            yield map_tensors(partial(next, iter([outlier, *others])), batch)

    def _same_labels(self, batch: Any) -> Any:
        """Other labels or masks would move the loss's normalisers, so those stay."""
        both = enumerate(zip(tensors_in(batch), tensors_in(self._trial.batch), strict=True))
        inputs = (new if not i or _is_measured(new) else old for i, (new, old) in both)
        return map_tensors(partial(next, inputs), self._trial.batch)

    def _in_a_module(self, batch: Any) -> str:
        before, after = self._before, self._run(batch)
        spread = partial(spreads, n=self._group, tolerance=self._tolerance)
        for label, output in before.outputs.items():
            if spread(output, after.outputs.get(label)):
                earlier = spread(before.inputs.get(label), after.inputs.get(label))
                if not (self._resized or self._parts_over_groups(label, earlier)):
                    break
                return f"the code just before {label}" if earlier else label
        return ""

    def _parts_over_groups(self, label: str, earlier: bool) -> bool:
        """Whether groups of equal size hold other samples, and the routes first part at `label`."""
        if first_difference(self._inquiry) != (f"the input of {label}" if earlier else label):
            return False
        a, b = (trace.modules.modules[label].shapes for trace in self._inquiry.traces)
        first = (next(iter(run.inputs.values())) for run in (self._before, self._other))
        return a != b or not torch.equal(*first)

    def _in_the_loss(self, batch: Any) -> str:
        batch = self._same_labels(batch)
        after = self._run(batch)
        for label in reversed(self._before.outputs):
            if change_of_others(self._before, after, label, self._group)[1] > 100 * self._tolerance:
                return "the loss" if self._regrouped(label, batch, after) else ""
        return ""

    def _regrouped(self, label: str, batch: Any, after: Run) -> bool:
        """Whether the other route joins sample 0 to other samples than this one does."""
        mine = influence_of(self._before, after, label, self._tolerance)
        theirs = influence_of(self._other, self._run(batch, other=True), label, self._tolerance)
        if mine is None or theirs is None:
            return self._resized
        if not (self._resized or theirs.reached.any()):
            return False  # It has another loss, which joins no samples.
        differently = influences_differ(mine, theirs, self._tolerance)
        return self._resized if differently is None else differently

    def bends_the_mean(self) -> bool:
        """Whether the loss is a curved function of a mean over samples, such as a square root.

        Sample 0 then rescales the others' gradients, as it does through a count. But only here does
        the factor depend on the weights.
        """
        if not self._resized:
            return False
        batch = self._same_labels(next(self._batches()))
        after = self._run(batch)
        for label in reversed(self._before.grads):
            factor, _ = change_of_others(self._before, after, label, self._group)
            if abs(factor - 1) > 100 * self._tolerance:
                moved = partial(_other_weights, self._trial)
                runs = [self._run(data, moved) for data in (self._trial.batch, batch)]
                again, _ = change_of_others(runs[0], runs[1], label, self._group)
                bends = abs(again - factor) > 100 * self._tolerance
                return bends and self._regrouped(label, batch, after)
        return False


def _experiments(inquiry: Inquiry) -> list[_Experiment]:
    """On the route with the larger first group, or on both: sample 0 may be in only one's."""
    sizes = [trace.modules.group_sizes or [0] for trace in inquiry.traces]
    largest = max(sizes[0][0], sizes[1][0])
    if inquiry.losses_agree or min(largest, count_samples(inquiry.trial.batch)) < 2:
        return []
    return [_Experiment(inquiry, side, sizes) for side in SIDES if sizes[side][0] == largest]


def _is_measured(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and bool(tensor.frac().any())


@contextmanager
def _other_weights(trial: Trial) -> Iterator[None]:
    """A trial's own nudge would also move the batch, and with it a sum of sample weights."""
    for parameter in trial.params.values():  # Stand-ins, which the run's sandbox drops.
        Nudge(0, 0.25).apply_(parameter)
    yield


@contextmanager
def _running_statistics(model: nn.Module) -> Iterator[None]:
    def to_eval(module: nn.Module, _: object) -> None:
        module.training = False

    # Hooks, since a route may call model.train(). The run's sandbox removes them.
    for module in model.modules():
        if isinstance(module, BatchNorm):
            module.register_forward_pre_hook(to_eval)
    yield


def curved_mean(inquiry: Inquiry) -> list[Cause]:
    """Coupling that looks like wrong weights, but that no fixed weights would cure."""
    return _curved_mean(_experiments(inquiry))


def _curved_mean(experiments: list[_Experiment]) -> list[Cause]:
    if not any(experiment.bends_the_mean() for experiment in experiments):
        return []
    message = (
        "the loss is not linear in a mean or sum over the samples, so each sample's gradient "
        "depends on the others, and the routes group them differently."
    )
    remedy = (
        "Take the root, logarithm or ratio once, of the whole batch's mean, or train on the mean "
        "itself. No fixed weights make the parts add up."
    )
    return [Cause("sample_coupling", "the loss", message, remedy)]


def sample_coupling(inquiry: Inquiry) -> tuple[list[Cause], Inquiry | None]:
    """The cause, and the inquiry with the coupling removed where that can be done."""
    model, experiments = inquiry.trial.model, _experiments(inquiry)
    where = next(filter(None, (experiment.where() for experiment in experiments)), "")
    if not where:
        return _curved_mean(experiments), None
    message = (
        f"in {where}, a sample's result depends on the other samples, and the routes group "
        "them differently."
    )
    norms = [module for module in model.modules() if isinstance(module, BatchNorm)]
    if not any(type(norm).__name__ in where for norm in norms):
        return [Cause("sample_coupling", where, message, _GATHER)], None
    remedy = (
        "Use GroupNorm or LayerNorm, or put BatchNorm in eval mode; across processes, use "
        "SyncBatchNorm. No weighting makes the statistics of parts equal those of the whole."
    )
    rest = None
    if all(norm.running_mean is not None for norm in norms):
        rest = inquiry.under(partial(_running_statistics, model))
        outcome = "a gap remains" if rest.open else "the routes agree"
        message += f" With running statistics, {outcome}."
    return [Cause("sample_coupling", where, message, remedy)], rest
