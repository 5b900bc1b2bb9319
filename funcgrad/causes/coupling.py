"""A sample's result depends on the other samples, and the routes group them differently."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial

import torch

from funcgrad.causes.forward import first_difference
from funcgrad.causes.influence import change_of_others, influence_of, influences_differ, spreads
from funcgrad.causes.remainder import Remainder
from funcgrad.replay.observers.activations import Activations
from funcgrad.runs.finding import Finding
from funcgrad.runs.request import Intervention
from funcgrad.runs.run import SIDES, Unavailable

_RUNNING = Intervention("running_statistics")


class _Experiment:
    """Changes sample 0, and watches the others in one route."""

    def __init__(self, rest: Remainder, side: int, sizes: list[list[int]]) -> None:
        self._rest, self._tolerance = rest, rest.tolerance
        self._side, self._group = side, sizes[side][0]
        self._resized = set(sizes[0]) != set(sizes[1])

    def _run(self, *changes: Intervention, other: bool = False) -> Activations:
        side = 1 - self._side if other else self._side
        run = self._rest.rerun(side, *changes, observers=("activations",))
        seen: Activations = run.observed["activations"]
        return seen

    @cached_property
    def _before(self) -> Activations:
        return self._run()

    @cached_property
    def _other(self) -> Activations:
        return self._run(other=True)

    def where(self) -> str:
        """The first module that joins the samples, or the loss, or an empty string."""
        for donor in self._donors():
            with suppress(Unavailable):
                if place := self._in_a_module(donor) or self._in_the_loss(donor):
                    return place
        return ""

    def _donors(self) -> Iterator[int]:
        n = self._rest.pair.samples or 0
        yield from range(n - 1, 0, -max(1, n // 5))  # Some may be too like sample 0 to tell.
        yield 0  # Only an outlier moves a maximum over the batch.

    def _in_a_module(self, donor: int) -> str:
        before, after = self._before, self._run(_first_sample(donor, same_labels=False))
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
        if first_difference(self._rest) != (f"the input of {label}" if earlier else label):
            return False
        a, b = (trace.modules.returned[label].shapes for trace in self._rest.traces)
        first = (next(iter(run.inputs.values())) for run in (self._before, self._other))
        return a != b or not torch.equal(*first)

    def _in_the_loss(self, donor: int) -> str:
        batch = _first_sample(donor, same_labels=True)
        after = self._run(batch)
        for label in reversed(self._before.outputs):
            if change_of_others(self._before, after, label, self._group)[1] > 100 * self._tolerance:
                return "the loss" if self._regrouped(label, batch, after) else ""
        return ""

    def _regrouped(self, label: str, batch: Intervention, after: Activations) -> bool:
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
        batch = _first_sample(next(self._donors()), same_labels=True)
        after = self._run(batch)
        for label in reversed(self._before.grads):
            factor, _ = change_of_others(self._before, after, label, self._group)
            if abs(factor - 1) > 100 * self._tolerance:
                moved = Intervention("other_weights")
                runs = [self._run(moved), self._run(batch, moved)]
                again, _ = change_of_others(runs[0], runs[1], label, self._group)
                bends = abs(again - factor) > 100 * self._tolerance
                return bends and self._regrouped(label, batch, after)
        return False


def _experiments(rest: Remainder) -> list[_Experiment]:
    """On the route with the larger first group, or on both: sample 0 may be in only one's."""
    sizes = [trace.modules.group_sizes or [0] for trace in rest.traces]
    largest = max(sizes[0][0], sizes[1][0])
    if rest.losses_agree or min(largest, rest.pair.samples or 0) < 2:
        return []
    return [_Experiment(rest, side, sizes) for side in SIDES if sizes[side][0] == largest]


def _first_sample(donor: int, same_labels: bool) -> Intervention:
    return Intervention("first_sample", (donor, same_labels))


def curved_mean(rest: Remainder) -> Remainder | None:
    """Coupling that looks like wrong weights, but that no fixed weights would cure."""
    if not any(experiment.bends_the_mean() for experiment in _experiments(rest)):
        return None
    return rest.located(Finding("sample_coupling", "the loss", ("curved mean",))).given_up()


def sample_coupling(rest: Remainder) -> Remainder:
    where = next(filter(None, (experiment.where() for experiment in _experiments(rest))), "")
    if not where:
        return curved_mean(rest) or rest
    # Samples that are alone may leave a weight without a gradient, so that is asked again.
    kept = tuple(f for f in rest.findings if f.code != "missing_gradient")
    rest = replace(rest, findings=kept, names=tuple(rest.grads[0]))
    finding = Finding("sample_coupling", where, ("coupled",), {"place": where})
    if "BatchNorm" not in where or _RUNNING in rest.pair.interventions:
        return rest.located(finding).given_up()
    after = rest.under(_RUNNING)
    return after.removed(replace(finding, claims=("coupled", "batch statistics", after.outcome)))
