"""A script as one side of a check. Each run costs a start, so it answers only what matters most."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from funcgrad.runs.request import Request
from funcgrad.runs.run import Run, Source, Unavailable
from funcgrad.scripts.deal import samples_of
from funcgrad.scripts.error import ScriptError
from funcgrad.scripts.messages import Feed
from funcgrad.scripts.script import Script
from funcgrad.scripts.step import Step

STARTS = 6

_OTHER_INPUTS = (
    "When {name} was started again, its model was given other inputs, or the step had another "
    "number of backward passes. Look for data that comes from a clock or an unseeded generator, "
    "and for code between the DataLoader and the model that mixes or picks the samples of a batch."
)
_PYTHON_DRAWS = (
    "During the step, {name} draws from Python's or NumPy's generator. Those numbers go with a "
    "place in the step and not with a sample, and cannot be switched off."
)


def _as_started(request: Request, tracer: str = "terms") -> Request:
    """The run that answers a request, and with it the requests that usually come next."""
    precision, asked = request.precision, set(request.observers)
    if request.follow or (precision and asked == {"first_calls"}):
        return Request(precision, follow=True, observers=("first_calls",))
    if asked & {"trace", "terms"} or (precision and request.repeat):
        return Request(precision, observers=(tracer,))
    if not precision and (request.repeat or asked & {"flushes", "first_calls"}):
        return Request(observers=("flushes", "first_calls"))
    if asked <= {"nonfinite", "compensated_sums"}:
        return Request(precision, observers=request.observers)
    raise Unavailable("is not started for that")


@dataclass
class ScriptSource:
    script: Script
    feeds: Sequence[Feed]
    label: str = ""
    """How it differs from the script as it is."""
    doubts: tuple[str, ...] = ()
    steps: dict[Request, Step | Unavailable] = field(default_factory=dict)

    def run(self, request: Request) -> Run:
        step, scouted, doubts = self.step(request), self.script.scouted, list(self.doubts)
        passes = [[record.passes for record in s.records] for s in (step, scouted)]
        # A step that uses all its samples may still pad or normalise them with their batch.
        takes_all = self.label and scouted.inputs.hold(len(samples_of(scouted.hands)))
        if passes[0] != passes[1] or not (takes_all or scouted.inputs.matches(step.inputs)):
            doubts.append(_OTHER_INPUTS.format(name=self.script.name))
        if self.label and any(record.python_draws for record in step.records):
            doubts.append(_PYTHON_DRAWS.format(name=self.script.name))
        return replace(step.run, doubts=tuple(doubts))

    def step(self, request: Request) -> Step:
        if request.interventions != self.script.setting.interventions:
            raise Unavailable("is not started for that")
        if request.nudge is None:
            request = _as_started(request, self.script.scouted.tracer)
        elif request.nudge.target != "digits" and request.nudge.seed < self.script.probes:
            request = Request(request.precision, nudge=request.nudge)
        else:
            raise Unavailable("is not started for that")
        if request == Request():
            return self.script.scouted
        if request not in self.steps:
            self.steps[request] = self._start(request)
        step = self.steps[request]
        if isinstance(step, Unavailable):
            raise step
        return step

    def _start(self, request: Request) -> Step | Unavailable:
        if self.script.starts >= STARTS:
            return Unavailable(f"has been started {STARTS} times")
        purpose = [self.label, request.precision and f"in {request.precision}"]
        purpose.append("to find the cause" if request.observers else "")
        purpose.append("to measure its noise" if request.nudge else "")
        try:
            return self.script.again(request, self.feeds, ", ".join(filter(None, purpose)))
        except ScriptError as error:
            if request.observers:  # That costs a cause, or some certainty.
                return Unavailable("failed when it was observed")
            if request.precision == "float64" and "memory" in str(error).lower():
                return Unavailable("runs out of memory in float64")
            raise ScriptError(f"In the run {', '.join(filter(None, purpose))}: {error}") from None


@dataclass(frozen=True)
class Borrowing:
    """The same script on another deal. It only runs for the replays: it rounds as `lender` does."""

    lender: Source
    own: Source | None

    def run(self, request: Request) -> Run:
        if self.own is not None and request.precision and not _as_started(request).follow:
            return self.own.run(request)
        return replace(self.lender.run(request), borrowed=True)


@dataclass(frozen=True)
class SameConstants:
    """Both deals read the same tables and buffers, so their rounding makes no gap."""

    source: Source

    def run(self, request: Request) -> Run:
        return replace(self.source.run(request), constants=frozenset())


@dataclass(frozen=True)
class Unobserved:
    """Answers only with the working run and the replay, which every audit makes."""

    source: Source

    def run(self, request: Request) -> Run:
        if request.repeat or request.follow or request.observers:
            raise Unavailable("is not started for that")
        return self.source.run(request)
