"""The one judge: runs both routes, replays them, and measures again wherever it is in doubt."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from funcgrad.judge import rules
from funcgrad.judge.evidence import Evidence
from funcgrad.judge.measure import Grads, combined, condensed, distance, ratio, sketches
from funcgrad.judge.nudge import Nudge
from funcgrad.judge.reporting import REPLAYED, report_of
from funcgrad.judge.trial import SIDES, Trial
from funcgrad.pytorch.source import describe_error
from funcgrad.report.data import Report, Verdict
from funcgrad.state.memory import is_out_of_memory

_PROBES = 3
_WEAK_PROBES = 8


@dataclass(frozen=True)
class Judgement:
    report: Report
    evidence: Evidence
    sketches: list[dict[str, Tensor]]
    """Of the two working gradients."""


def judge(trial: Trial) -> Judgement:
    return _Hearing(trial).decide()


class _Hearing:
    def __init__(self, trial: Trial) -> None:
        self.trial = trial
        self.notes: list[str] = []
        # Unobserved and in their own precision first, so that the user's errors surface unchanged.
        outcomes = [trial.run(side) for side in SIDES]
        self.evidence = Evidence.of(outcomes[0].grads, outcomes[1].grads, outcomes[0].unit)
        self.first = [sketches(outcome.grads, trial.params) for outcome in outcomes]
        self.working = [condensed(outcome.grads) for outcome in outcomes]
        self.replays: list[dict[str, Tensor]] = []
        self.dtype: torch.dtype | None = torch.float64

    def decide(self) -> Judgement:
        if rules.verdict_of(self.evidence) is Verdict.NONFINITE:
            return self._close(Verdict.NONFINITE, "the gradients of one run of each route.")
        refusal = self._replay()
        basis = REPLAYED if refusal is None else self._without_float64(refusal)
        if self.evidence.replayed and max(self.evidence.units) == rules.DOUBLE:
            self._probe(0)
            for f in self.evidence.figures.values():
                f.errors = list(map(max, f.errors, f.noise))
            basis = (
                "the model is already in float64, so its noise was measured by running both "
                "routes again with the last digit of the weights and inputs changed."
            )
        verdict = rules.verdict_of(self.evidence)
        if not verdict.ok and not self._repeats(verdict):
            return self._close(Verdict.INCONCLUSIVE, "two runs of each route from the same state.")
        for seed in range(_PROBES, _PROBES + (_PROBES if refusal is None else _WEAK_PROBES)):
            if not rules.doubtful(self.evidence):
                break
            self._probe(seed)
        if self.evidence.replayed and any(rules.flushed(self.evidence, side) for side in SIDES):
            self._probe(1)  # Exact zeros may also stand against a replay that is only noise.
        mismatch = rules.verdict_of(self.evidence) is Verdict.MISMATCH
        if mismatch and self.evidence.replayed and rules.within_working_precision(self.evidence):
            self._probe_data()
        verdict = rules.verdict_of(self.evidence)
        if verdict is Verdict.PRECISION_LOSS and self._was_bad_luck():
            verdict = Verdict.ROUNDING
        if verdict is Verdict.INCONCLUSIVE:
            self.notes.append(
                "Rounding alone moves these gradients so far that it would hide a bug. Let both "
                "routes accept float64."
            )
        return self._close(verdict, basis)

    def _close(self, verdict: Verdict, basis: str) -> Judgement:
        report = report_of(self.evidence, verdict, self.trial.names, basis, self.notes)
        return Judgement(report, self.evidence, self.first)

    def _replay(self) -> str | None:
        """Fill the evidence from runs in `self.dtype`, or say why that cannot be done."""
        replays, self.replays = [], []
        for side in SIDES:
            name = self.trial.names[side]
            try:
                outcome = self.trial.run(side, self.dtype)
            except Exception as error:
                what = "runs out of memory" if is_out_of_memory(error) else "fails"
                if self.dtype is None:
                    raise
                return f"{name} {what} in float64 ({describe_error(error)})"
            replays.append(condensed(outcome.grads))
            self.replays.append(sketches(outcome.grads, self.trial.params))
            self.evidence.add_replay(side, self.working[side], replays[side])
            if self.dtype is not None and not math.isfinite(self.evidence.replay_norm(side)):
                return f"{name} is not finite in float64"
            self.evidence.units[side] = outcome.unit
            self.evidence.leaked |= outcome.leaked
            del outcome
        self.evidence.add_replay_gap(replays[0], replays[1], self.dtype or self.trial.dtype)
        if self.dtype is not None and rules.replay_strays(self.evidence):
            return (
                "a route takes another path in float64, where the two part although they "
                "agree as they are"
            )
        return None

    def _without_float64(self, refusal: str) -> str:
        """Judge by noise alone: in float32 if the routes allow it, and else as they are."""
        self.dtype = torch.float32
        if self.trial.dtype == torch.float64 or self._replay() is not None:
            self.dtype = None
            self._replay()
            self.evidence.replay_dtype = min(
                self.trial.dtype, torch.float32, key=lambda d: d.itemsize
            )
        for seed in range(_PROBES):
            self._probe(seed)
        norm = max(self.evidence.replay_norm(side) for side in SIDES)
        reach = ratio(combined(rules.allowances(self.evidence).values()), norm)
        return (
            f"{refusal}, so the noise was estimated by perturbing the weights and inputs at "
            "rounding level. This check is less sensitive: it misses a bug below "
            f"about {reach:.0e}, and may take lost precision for a mismatch."
        )

    def _spread(self, again: Grads, before: dict[str, Tensor]) -> dict[str, float]:
        now = sketches(again, self.trial.params)
        return {name: distance(now[name], before[name]) for name in now}

    def _probe(self, seed: int) -> None:
        for side in SIDES:
            again = self.trial.run(side, self.dtype, nudge=Nudge(seed)).grads
            for name, moved in self._spread(again, self.replays[side]).items():
                noise = self.evidence.figures[name].noise
                noise[side] = max(noise[side], moved if math.isfinite(moved) else 0.0)

    def _probe_data(self) -> None:
        """A bug's gap hardly moves with the data. One from a cached table or soft labels does."""
        nudge = Nudge(0, 2 * rules.SINGLE, data=True)
        with suppress(Exception):  # The route may insist on exact data.
            a, b = (
                sketches(self.trial.run(s, self.dtype, nudge=nudge).grads, self.trial.params)
                for s in SIDES
            )
            for name, f in self.evidence.figures.items():
                moved = distance(a[name] - b[name], self.replays[0][name] - self.replays[1][name])
                f.data_noise = moved if math.isfinite(moved) else 0.0
            if rules.mismatched(self.evidence):  # Then a bug is there, in all its parameters.
                for f in self.evidence.figures.values():
                    f.data_noise = 0.0

    def _repeats(self, verdict: Verdict) -> bool:
        """Whether the routes give the same again, where it matters for the verdict."""
        figures, allowed = self.evidence.figures, rules.allowances(self.evidence)
        for side in SIDES:
            norm = self.evidence.replay_norm(side)
            if verdict is Verdict.PRECISION_LOSS:
                spread = self._spread(self.trial.run(side).grads, self.first[side])
                floor = max(self.evidence.error(side) / 2, 16 * self.evidence.units[side] * norm)
                varies = combined(spread.values()) > floor
            else:
                spread = self._spread(self.trial.run(side, self.dtype).grads, self.replays[side])
                # Without float64 the allowance was measured on this same spread.
                floors = allowed if self.evidence.replayed else dict.fromkeys(allowed, norm / 100)
                varies = any(
                    spread[name] > max(floors[name], f.replay_gap / 100)
                    for name, f in figures.items()
                )
            if varies:
                self.notes.append(
                    f"Run twice from the same weights, batch and random state, "
                    f"{self.trial.names[side]} does not repeat itself: its gradients differ by "
                    f"{ratio(combined(spread.values()), norm):.1e}. Look for a counter, an "
                    "iterator, a clock or an unseeded generator that it reads, and reset that "
                    "at the start of the route."
                )
                return False
        return True

    def _was_bad_luck(self) -> bool:
        """Whether one route's extra error is an accident of these weights, like a flipped ReLU.

        Swamping and underflow come back at slightly different weights. An accident does not.
        """
        errors, sides = rules.relative_errors(self.evidence), rules.damaged_sides(self.evidence)
        side = sides[0]
        unit = self.evidence.units[side]
        if not self.evidence.replayed or max(errors) > rules.RUINED:
            return False
        if not rules.is_damaged(errors[side], errors[1 - side], unit):
            return False
        for seed in range(2):
            errors = [self._error_nearby(s, Nudge(seed, 2.0**-14)) for s in SIDES]
            if not rules.is_damaged(2 * errors[side], errors[1 - side], unit):
                self.notes.append(
                    f"Rounding moved {self.trial.names[side]} unusually far, but not at nearby "
                    "weights. That happens when it tips a ReLU, a maximum or a comparison."
                )
                return True
        return False

    def _error_nearby(self, side: int, nudge: Nudge) -> float:
        with self.trial.sandbox(nudge=nudge) as batch:
            nearby = replace(self.trial, batch=batch)
            working, replay = (nearby.run(side, dtype).grads for dtype in (None, torch.float64))
        error = combined(distance(working[name], replay[name]) for name in working)
        return ratio(error, combined(map(distance, replay.values())))
