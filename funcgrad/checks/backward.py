"""The check `backward`: each hand-written backward is the derivative of its own forward.

`checks.derivatives` keeps calls while the script runs, and tests them afterwards. This judges what
all ranks have found. What a correct script does on purpose is only a warning.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from torch import Tensor, nn
from torch.optim import Optimizer

from funcgrad.checks.derivatives.capture import BackwardCheck
from funcgrad.checks.derivatives.findings import CallTested, FunctionsSeen
from funcgrad.checks.derivatives.script_call import ScriptWeights
from funcgrad.checks.outcome import Outcome, skipped
from funcgrad.checks.recording import Recording
from funcgrad.checks.saved_tensors import ComparingSaved, GivenBack
from funcgrad.checks.spec import CheckSpec, Measurement
from funcgrad.pytorch.autograd import Root
from funcgrad.record.events import PATIENCE, Event
from funcgrad.record.recorder import Recorder
from funcgrad.record.updates import held_by
from funcgrad.report.finding import first_of_each
from funcgrad.report.tables import listing
from funcgrad.report.wording import counted, percent, steps_text


class _Functions(Measurement):
    """It begins at the first sign of training, since its patch makes PyTorch load the compiler."""

    def __init__(self, recorder: Recorder, steps: range) -> None:
        # The recording goes on for an optimizer that has not stepped yet.
        super().__init__(recorder, range(steps.start, steps.stop + PATIENCE))
        self._check = BackwardCheck()
        self._optimized: set[int] = set()
        """By their ids. If the script ends by itself, its optimizers are gone before `finish`."""

    def optimizer_made(self, optimizer: Optimizer) -> None:
        self.step_begins()

    def module_called(self, module: nn.Module, arguments: object) -> None:
        self.step_begins()

    def step_begins(self) -> None:
        if self.step in self.steps:
            self._check.keep_calls(self.step)
        elif self.step >= self.steps.stop:
            self._check.end()

    def backward_begins(self, roots: Sequence[Root], accumulates: bool) -> None:
        if self.step in self.steps:
            self._check.search(roots)

    def weights_updated(self, weights: Mapping[str, Tensor], optimizer: Optimizer | None) -> None:
        if self.step in self.steps:
            self._optimized |= {id(w) for o in self.recorder.updates.living for w in held_by(o)}

    def steps_recorded(self) -> None:
        self.steps = range(0)
        self._check.end()

    def finish(self) -> Sequence[Event]:
        recorder = self.recorder
        names = {id(weight): name for name, weight in recorder.names.parameters}
        recorder.is_busy = True
        try:
            return [self._check.results(ScriptWeights(names, self._optimized))]
        finally:
            recorder.is_busy = False


def is_hidden(ranks: Sequence[Recording]) -> bool:
    """Whether there is compiled code, in which no Function can be seen."""
    return any(seen.is_compiled for rank in ranks for seen in rank.all(FunctionsSeen))


def _is_searched(ranks: Sequence[Recording]) -> bool:
    return bool(ranks) and all(any(s.passes for s in rank.all(FunctionsSeen)) for rank in ranks)


def check(ranks: Sequence[Recording], eagerly: Sequence[Recording] = ()) -> Outcome:
    """`eagerly` is a run without `torch.compile`, if the script uses that."""
    if not _is_searched(ranks):
        return skipped("the run ended before its Functions had been tested")
    seen = [event for rank in (*ranks, *eagerly) for event in rank.all(FunctionsSeen)]
    calls = _blamed([call for event in seen for call in event.calls])
    left_out = [f"{call.name} was left out: {call.left_out}" for call in calls if call.left_out]
    if is_hidden(ranks) and (is_hidden(eagerly) or not _is_searched(eagerly)):
        left_out.append("compiled code may hide an autograd.Function, and was not run uncompiled")
    elif anew := [step for event in seen for step in event.compiled_anew]:
        left_out.append(
            f"code that was compiled anew in {steps_text(anew)} may hide an autograd.Function; "
            f"try --step {max(anew)}"
        )
    tested = [call for call in calls if call.sensitivity and not call.left_out]
    names = listing(list(dict.fromkeys(call.name for call in tested)))
    sensitivity = max((call.sensitivity or 0.0 for call in tested), default=0.0)
    given_back = [event for rank in (*ranks, *eagerly) for event in rank.all(GivenBack)]
    held = []
    if tested:
        held.append(
            f"the backward of {names} is the derivative of its forward, to "
            f"{percent(sensitivity)} in {counted(len(tested), 'call')}"
        )
    if given_back:
        count = counted(len(given_back), "call")
        held.append(f"checkpoints and hooks give back the saved values, in {count}")
    findings = [*(call.finding for call in calls), *(event.finding for event in given_back)]
    return Outcome(
        first_of_each(filter(None, findings)),
        examined=len(tested) + len(given_back),
        held="; ".join(held),
        left_out=left_out,
        absent="the backward passes run no autograd.Function or custom op but PyTorch's own",
    )


def _blamed(calls: Sequence[CallTested]) -> list[CallTested]:
    """A checkpoint is not to blame for a backward that runs inside it."""
    doubtful = {call.where: call.name for call in calls if call.finding or call.left_out}
    blamed = []
    for call in calls:
        inner = [
            doubtful[where] for where in sorted(call.inner - {call.where}) if where in doubtful
        ]
        if call.finding and inner:
            why = f"its gradients go through {listing(inner)}"
            call = replace(call, finding=None, sensitivity=None, left_out=why)
        blamed.append(call)
    return blamed


CHECK = CheckSpec(
    "backward",
    fails_when="An `autograd.Function`, a custom op or compiled code is not the "
    "derivative of its forward; a checkpoint recomputes other values",
    warns_of="A straight-through estimator; a gradient reversal; a slight change in a checkpoint; "
    "hooks that change saved tensors",
    rule=check,
    eager_rule=check,
    measurement=(_Functions, ComparingSaved),
    warnings=("backward",),
)
