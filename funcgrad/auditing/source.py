"""A script as one side of a check. Each run costs a start, so it answers only what matters most."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from funcgrad.auditing.error import ScriptError
from funcgrad.auditing.messages import Feed
from funcgrad.auditing.regroup import samples_of
from funcgrad.auditing.script import Script
from funcgrad.auditing.step import Step
from funcgrad.runs.compilation import COMPILE, compiled_as
from funcgrad.runs.measure import combined, distance
from funcgrad.runs.request import Request
from funcgrad.runs.run import Run, Source, Unavailable

STARTS = 6
_SAME, _NOISE = 2.0**-22, 2.0**-40
"""The compiler may work out a constant in float32, and a gradient may be zero on paper."""

_OTHER_INPUTS = (
    "When {name} was started again, its model was given other inputs, or the step had another "
    "number of backward passes. Look for data that comes from a clock or an unseeded generator, "
    "and for code between the DataLoader and the model that mixes or picks the samples of a batch."
    " If that is meant, as with mixup, use --allow sample_coupling."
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
    if not precision and (request.repeat or request.checked or asked & {"flushes", "first_calls"}):
        return Request(observers=("flushes", "first_calls"), checked=True)
    if asked <= {"nonfinite", "compensated_sums"}:
        return Request(precision, observers=request.observers)
    raise Unavailable("is not started for that")


def _agree(a: Step, b: Step) -> bool:
    ours, theirs = a.run.sketches, b.run.sketches
    noise = _NOISE * combined(map(distance, ours.values()))
    return all(distance(g, theirs.get(k)) <= _SAME * distance(g) + noise for k, g in ours.items())


@dataclass
class ScriptSource:
    script: Script
    feeds: Sequence[Feed]
    label: str = ""
    """How it differs from the script as it is."""
    doubts: tuple[str, ...] = ()
    steps: dict[Request, Step | Unavailable] = field(default_factory=dict)

    def run(self, request: Request) -> Run:
        step, first_run, doubts = self.step(request), self.script.first_run, list(self.doubts)
        passes = [[record.passes for record in s.records] for s in (step, first_run)]
        # A step that uses all its samples may still pad or normalise them with their batch.
        takes_all = self.label and first_run.inputs.hold(len(samples_of(first_run.batches_by_rank)))
        if passes[0] != passes[1] or not (takes_all or first_run.inputs.matches(step.inputs)):
            doubts.append(_OTHER_INPUTS.format(name=self.script.name))
        if self.label and any(record.python_draws for record in step.records):
            doubts.append(_PYTHON_DRAWS.format(name=self.script.name))
        return replace(step.run, doubts=tuple(doubts))

    def step(self, request: Request) -> Step:
        changes = [c for c in request.interventions if c not in self.script.setting.interventions]
        compiling = [change for change in changes if change.name == COMPILE]
        # Every start has its randomness off, which experiments with the compiler may ask for.
        known = {COMPILE, "expectations"} if compiling else set()
        if any(change.name not in known for change in changes):
            raise Unavailable("is not started for that")
        if request.nudge is not None:
            is_probed = request.nudge.target != "digits" and request.nudge.seed < self.script.probes
            if changes or not is_probed:
                raise Unavailable("is not started for that")
            return self._started(Request(request.precision, nudge=request.nudge))
        tracer = self.script.first_run.tracer
        usual = _as_started(request, tracer)
        if request.checked and usual not in self.steps and not self._suspects_an_op():
            raise Unavailable("is not started for that")
        if self.script.first_run.run.compilation is None or request.observers:
            return self._started(usual)
        # Observed starts run eagerly. So they repeat compiled code only where the two agree.
        plain, eager = Request(request.precision), Request(request.precision, observers=(tracer,))
        if compiling[-1:] == [compiled_as("not at all")] and eager in self.steps:
            return self._started(eager)
        if compiling and compiling[-1] != compiled_as("afresh"):  # As every start does.
            return self._started(plain.under(compiling[-1]))
        if request.repeat and not _agree(self._started(usual), self._started(plain)):
            return self._started(replace(plain, repeat=1))
        return self._started(usual)

    def try_eagerly(self, other: ScriptSource) -> None:
        """If this deal, run eagerly, gives the gradient of `other`, compiled, that proves both."""
        replay = Request("float64")
        eager = replay.under(compiled_as("not at all"))
        with suppress(Unavailable):
            if _agree(other._started(replay), self._started(eager)):
                self.steps[replay], other.steps[eager] = self.steps[eager], other.steps[replay]

    def _suspects_an_op(self) -> bool:
        return any(isinstance(step, Step) and step.run.wrong_ops for step in self.steps.values())

    def _started(self, request: Request) -> Step:
        if request == Request():
            return self.script.first_run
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
        if request.interventions:
            is_eager = request.interventions == (compiled_as("not at all"),)
            purpose.append("uncompiled" if is_eager else "compiled otherwise")
        purpose.append("to find the cause" if request.observers else "")
        purpose.append("to measure its noise" if request.nudge else "")
        if request.precision and not (request.observers or request.nudge):
            request = replace(request, checked=True)  # That is cheap beside a start.
        try:
            return self.script.again(request, self.feeds, ", ".join(filter(None, purpose)))
        except ScriptError as error:
            if request.observers or request.interventions:  # That costs a cause, or some certainty.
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
