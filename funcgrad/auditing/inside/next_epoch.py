"""Takes the first run on from the recorded steps, through a validation and into the second epoch.

Nothing is shortened until those steps are over, so they and their schedule are the script's own.
A small model then trains on for a while as it is: its epoch may end by itself, and a validation
may come every N steps. After that the epoch's middle is left out, so that the same number of
micro-batches is left over as at its true end. A validation is cut to its first batches.

Ranks must all leave out the same batches. So where there are several, no decision rests on a
clock, or on what only one of them has seen.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import islice, pairwise
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from funcgrad.auditing.inside.known_lengths import is_read_by_the_loop, length_of, tell_trainers
from funcgrad.auditing.inside.loaders import Loaders, Loop
from funcgrad.checks.model_calls import depends_on_mode, validations
from funcgrad.checks.recording import Recording
from funcgrad.pytorch.registry import wrapped
from funcgrad.record.events import EpochEnds, EpochLength, EpochSet, Shortened
from funcgrad.record.listener import Detail
from funcgrad.record.recorder import Recorder
from funcgrad.record.weights import has_other_ranks

_STEPS_AFTER = 2
_MOST_PASSES, _MOST_ON_RANKS, _WEIGHTS = 256, 64, 10**8
"""A model trains on for so many backward passes, and for no more than `_WEIGHTS` over its size."""
_SECONDS = 2.0
"""For that, for a validation, and for running a sampler to its end."""
_WATCHED_CALLS = 4
"""Of a validation, whose ops are seen."""
_KEPT_INDICES = 100_000
_TELLING = 4
"""The indices of a second epoch that show whether its order is new."""


class NextEpoch:
    def __init__(self, recorder: Recorder, loaders: Loaders) -> None:
        self._recorder, self._loaders = recorder, loaders
        self._marks: list[dict[int, int]] = []
        """At the end of each step, how many batches each pass over a loader had delivered."""
        self.is_on = False
        self._allowance = self._last_pass = 0
        self._began = 0.0
        self._paces: dict[int, EpochLength] = {}
        """By their numbers, the passes that the training is in."""
        self._limits: dict[int, int] = {}
        """For those of them that are settled, after how many batches they end."""
        self._is_closing = False
        """Whether the steps around the end of the epoch are recorded closely."""
        self._is_scoring = False
        """Whether the latest call of a module was made with gradients off, or in eval mode."""
        self._scoring_calls = 0
        self._validated_in: int | None = None
        self._second_epoch: int | None = None
        """These two are numbers of steps."""
        self._patches = ExitStack()

    @contextmanager
    def going_on(self, weights: int) -> Iterator[None]:
        """From the end of the recorded steps on."""
        most = _MOST_ON_RANKS if has_other_ranks() else _MOST_PASSES
        self._allowance = min(most, _WEIGHTS // max(weights, 1))
        self._last_pass = self._recorder.passes + self._allowance
        self.is_on, self._began = True, time.monotonic()
        self._look()
        self._loaders.ends_early = self._recorder.guard.hook(self._ends_early)
        with self._patches, wrapped(DataLoader, "__len__", self._length):
            yield

    def step_ended(self) -> None:
        self._marks = [*self._marks[-2:], {k.number: k.delivered for k in self._loaders.loops}]
        if self.is_on:
            self._look()

    def _look(self) -> None:
        run = self._run()
        if self._loaders.loops[1:]:
            self._second_epoch = run.second_epoch
        self._validated_in = next((call.step for call in validations(run)), None)

    def step_begins(self) -> None:
        if not self.is_on:
            return
        with self._recorder.measuring():
            if self._second_epoch is None:
                self._measure_paces()
                for number, pace in self._paces.items():
                    self._steer(self._loaders.loops[number], pace)
            else:
                self._is_closing = False
        self._scoring_calls = 0
        self._set_detail()

    def module_called(self, module: nn.Module) -> None:
        if self.is_on:
            self._is_scoring = not (torch.is_grad_enabled() and module.training)
            self._scoring_calls += self._is_scoring
            self._set_detail()

    def is_done(self) -> bool:
        """Asked at the end of a step."""
        if len(self._marks) < 2:
            return False
        step = self._recorder.updates.counter.number
        if self._second_epoch is None and (self._paces or self._used_loops()):
            return False
        if self._validated_in is not None:
            return max(self._validated_in, self._second_epoch or 0) + _STEPS_AFTER - 1 <= step
        if self._second_epoch == step and self._loaders.loops[-1].indices < _TELLING:
            return False
        return self._is_spent() or not (self._loaders.loops or depends_on_mode(self._run()))

    def why_done(self) -> str:
        """A clause, if no validation has come."""
        return "" if self._validated_in else "the audit waits no longer (--through goes further)"

    def _run(self) -> Recording:
        return Recording(self._recorder.events)

    def _is_past_a_validation(self) -> bool:
        """Asked as a step begins."""
        step = self._recorder.updates.counter.number
        return self._validated_in is not None and self._validated_in + _STEPS_AFTER <= step

    def _is_spent(self) -> bool:
        return self._recorder.passes >= self._last_pass or _is_late(self._began)

    def _set_detail(self) -> None:
        is_watched = self._is_scoring and 0 < self._scoring_calls <= _WATCHED_CALLS
        detail = Detail(follows_all_ops=is_watched, takes_norms=False)
        if self._is_closing:
            detail = Detail(follows_all_ops=True, weighs_terms=True, compares_ranks=True)
        self._recorder.detail = detail
        if is_watched:
            self._recorder.listen(between_passes=False)

    def _used_loops(self) -> list[Loop]:
        """The passes that gave the last step its batches, and that have an end."""
        before, after = self._marks[-2:]
        loops = (self._loaders.loops[n] for n in after if after[n] > before.get(n, 0))
        used = (loop for loop in loops if loop.at_backward and not loop.exhausted)
        trained = {batch.loader for batch in self._run().training_batches}
        return [
            loop
            for loop in used
            if (loop.source in trained or before.get(loop.number))
            and (isinstance(loop.loader.dataset, IterableDataset) or loop.length() is not None)
        ]

    def _measure_paces(self) -> None:
        for loop in self._used_loops() if self._marks[1:] and not self._paces else ():
            counts = [mark.get(loop.number, 0) for mark in self._marks]
            strides = {after - before for before, after in pairwise(counts)}
            per_step = strides.pop() if len(strides) == 1 else 0
            samples = max(length_of(loop.loader.dataset), 0)
            self._paces[loop.number] = EpochLength(loop.source, loop.length(), per_step, samples)
            self._recorder.events.append(self._paces[loop.number])

    def _steer(self, loop: Loop, pace: EpochLength) -> None:
        """Settle where the pass ends, and look closely once that is near."""
        if loop.number not in self._limits and not loop.exhausted:
            passes = self._last_pass - self._recorder.passes
            is_near = pace.batches is not None and pace.batches - loop.delivered <= passes
            if not has_other_ranks() and not is_near and self._is_past_a_validation():
                self._last_pass = 0  # There is nothing left to wait for.
            is_last = pace.batches is not None and pace.batches - loop.delivered <= pace.per_step
            if is_last:
                self._limits[loop.number] = pace.batches or 0
            elif self._is_spent() or passes < pace.per_step:
                self._shorten(loop, pace)
        end = self._limits.get(loop.number)
        if end is not None and pace.left_over and end % pace.per_step and not self._is_closing:
            self._is_closing = True
            self._recorder.events.append(EpochEnds(pace, end))

    def _shorten(self, loop: Loop, pace: EpochLength) -> None:
        length, per_step = pace.batches, pace.per_step or 1
        left_over = pace.left_over
        dataset = loop.loader.dataset
        if length and left_over and is_read_by_the_loop(length, per_step, dataset, loop.fetched_in):
            left_over = 0
        end = loop.delivered + (left_over - loop.delivered) % per_step
        if length is not None:
            tell_trainers(length, end)
        self._limits[loop.number] = end
        event = Shortened(loop.source, loop.epoch, end, loop.delivered)
        if not isinstance(dataset, IterableDataset):
            # A sampler may move on to its next epoch by itself, after its last index.
            batches, is_whole = loop.loader.run_ahead(_SECONDS)
            indices = (i for batch in batches if isinstance(batch, list) for i in batch)
            kept = tuple(i for i in islice(indices, _KEPT_INDICES) if isinstance(i, int))
            event = replace(event, indices=kept, is_drained=is_whole)
            for kind in {type(s) for s in loop.loader.samplers if hasattr(s, "set_epoch")}:
                self._patches.enter_context(wrapped(kind, "set_epoch", self._setting_epoch))
        self._recorder.events.append(event)

    def _setting_epoch(self, original: Callable[..., object], /, *args: Any, **kw: Any) -> object:
        self._recorder.events.append(EpochSet())
        return original(*args, **kw)

    def _length(self, original: Callable[[object], int], loader: object) -> int:
        """The shortened one, until the next pass over that loader begins."""
        latest = next(
            (k for k in reversed(self._loaders.loops) if k.loader.owner() is loader), None
        )
        length = original(loader)
        return length if latest is None else self._limits.get(latest.number, length)

    def _ends_early(self, loop: Loop) -> bool:
        if loop.number in self._limits:
            return loop.delivered >= self._limits[loop.number]
        self._is_scoring &= bool(loop.delivered)  # An earlier pass says nothing about this one.
        if loop.at_backward or not loop.delivered:
            return False
        if any(pace.loader == loop.source for pace in self._paces.values()):
            return False
        # With gradients on, these may also be the first micro-batches of a step.
        least = 2 if self._is_scoring else _MOST_ON_RANKS
        is_late = self._is_scoring and _is_late(loop.began)
        return is_late or loop.delivered >= max(least, self._allowance)


def _is_late(began: float) -> bool:
    return not has_other_ranks() and time.monotonic() - began > _SECONDS
