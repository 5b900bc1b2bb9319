"""The check `modes`: the model trains in training mode, and is validated in eval mode.

A script may keep layers, or a whole model, in eval mode on purpose. So training in eval mode is
only reported where `eval()` was called for something else.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from funcgrad.checks.model_calls import (
    MaskDrawn,
    ModelRun,
    NotingCalls,
    depends_on_mode,
    training_calls,
    validations,
)
from funcgrad.checks.outcome import Outcome
from funcgrad.checks.recording import Recording, why_stopped
from funcgrad.checks.spec import CheckSpec
from funcgrad.record.events import Shortened
from funcgrad.report.finding import Finding, Harm, first_of_each
from funcgrad.report.wording import counted, joined, sentences, steps_text


def _layers(dropouts: int, norms: int) -> str:
    parts = [counted(dropouts, "dropout layer")] * bool(dropouts)
    return joined(parts + [f"{counted(norms, 'layer')} with running statistics"] * bool(norms))


@dataclass(frozen=True)
class TrainsInEvalMode(Finding):
    code = "mode"
    harm = Harm.WRONG_GRADIENT
    call: ModelRun
    """The first that does."""
    steps: int
    validation: ModelRun | None
    """None if `from_pretrained` has set the mode."""

    def headline(self) -> str:
        if self.validation is None:
            return "the model trains in eval mode"
        return "training goes on in eval mode after a validation"

    def message(self) -> str:
        call = self.call
        why = f"from_pretrained, at {call.switch.where.brief}, has returned it in that mode."
        if self.validation is not None:
            why = (
                f"eval() was called at {self.validation.switch.where.brief} for the validation at "
                f"{self.validation.where.brief}, and the mode was not set back afterwards."
            )
        effects = ["dropout is off"] * bool(call.dropouts[1] or not call.norms[1])
        effects += ["BatchNorm's statistics stay as they are"] * bool(call.norms[1])
        return sentences(
            f"this line trains {call.name} in eval mode for {counted(self.steps, 'step')} in a "
            f"row, so {joined(effects)}.",
            why,
        )

    def remedy(self) -> str:
        when = "before training" if self.validation is None else "after each validation"
        return f"Call model.train() {when}. If eval mode is meant, use --allow mode."


@dataclass(frozen=True)
class ValidatesInTrainingMode(Finding):
    code = "mode"
    call: ModelRun

    def headline(self) -> str:
        return "the validation runs in training mode"

    def message(self) -> str:
        dropouts, norms = self.call.dropouts[0], self.call.norms[0]
        effects = ["its results are random"] * bool(dropouts or not norms)
        effects += ["its samples move BatchNorm's statistics"] * bool(norms)
        layers = _layers(dropouts, norms) or "its dropout"
        return (
            f"this line runs {self.call.name} without training it, and with {layers} in training "
            f"mode. So {joined(effects)}."
        )

    def remedy(self) -> str:
        return "Call model.eval() before the validation, and model.train() after it."


@dataclass(frozen=True)
class DropsInEvalMode(Finding):
    code = "mode"
    call: ModelRun

    def headline(self) -> str:
        return "dropout stays on in eval mode"

    def message(self) -> str:
        return (
            f"this line draws a dropout mask in the validation at {self.call.where.brief}, "
            f"although every layer of {self.call.name} is in eval mode."
        )

    def remedy(self) -> str:
        return (
            "Pass training=self.training to F.dropout, and dropout_p=p if self.training else 0.0 "
            "to an attention. Make an nn.Dropout in __init__, and not in forward."
        )


def check(ranks: Sequence[Recording]) -> Outcome:
    runs = [rank.whole for rank in ranks]
    if not any(map(training_calls, runs)):
        if any(run.all(ModelRun) for run in runs):
            return Outcome(left_out=["no backward pass was seen to go through a module's call"])
        return Outcome(absent="no module with trained weights is called")
    if not any(map(depends_on_mode, runs)):
        return Outcome(absent="no dropout and no BatchNorm was seen")
    findings = [f for run in runs for f in (*_in_eval_mode(run), *_in_training_mode(run))]
    run = max(runs, key=lambda run: len(validations(run)))  # One rank may validate for all.
    training, validating = training_calls(run), validations(run)
    steps = {call.step for call in training}
    in_training_mode = {call.step for call in training if call.is_training}
    by_mode = {"training": in_training_mode, "eval": steps - in_training_mode}
    held = joined([f"{counted(len(s), 'step')} in {mode} mode" for mode, s in by_mode.items() if s])
    if validating:
        after = sum(step >= validating[0].step for step in steps)
        held += f", {after} of them after the validation at {validating[0].where.brief}"
    left_out = _left_out(run, why_stopped(ranks))
    return Outcome(first_of_each(findings), len(steps), held, left_out)


def _left_out(run: Recording, why: str) -> list[str]:
    validating = validations(run)
    if not validating:
        if run.has_ended and not run.all(Shortened):
            return []
        last = max(call.step for call in training_calls(run))
        return [f"no validation came in {steps_text(range(1, last + 1))}" + f", {why}" * bool(why)]
    after = {call.step for call in training_calls(run) if call.step >= validating[0].step}
    if len(after) < 2 and not run.has_ended:
        return ["the training after the validation was not reached" + f", {why}" * bool(why)]
    return []


def _in_eval_mode(run: Recording) -> Iterator[Finding]:
    by_model: dict[int, dict[int, list[ModelRun]]] = defaultdict(lambda: defaultdict(list))
    for call in training_calls(run):
        by_model[call.model][call.step].append(call)
    validating = [call for call in validations(run) if not call.is_training]
    masks = {event.call for event in run.all(MaskDrawn)}
    for by_step in by_model.values():
        # An adversarial example is made in eval mode, in a step that then trains.
        idle = [calls[0] for calls in by_step.values() if not any(c.is_training for c in calls)]
        trains = [call for calls in by_step.values() for call in calls if call.is_training]
        for call in idle:
            steps = sum(other.switch == call.switch for other in idle if other.step >= call.step)
            drops = call.dropouts[1] or any(other.number in masks for other in trains)
            was_training = any(other.step < call.step for other in trains)
            if steps < 2 or not (drops or call.norms[1]) or not (was_training or call is idle[0]):
                continue
            if validation := _left_by(call, validating, was_training):
                yield TrainsInEvalMode(str(call.where), call, steps, validation, is_warning=True)
            elif drops and call.switch.where.function == "from_pretrained":
                yield TrainsInEvalMode(str(call.where), call, steps, None, is_warning=True)


def _left_by(call: ModelRun, validating: Sequence[ModelRun], was_training: bool) -> ModelRun | None:
    """The validation whose `eval()` is in force. One more, as before a test, changes nothing."""
    for validation in validating:
        is_repeated = was_training and validation.switch.first == call.switch.first
        if validation.number < call.number and (validation.switch == call.switch or is_repeated):
            return validation
    return None


def _in_training_mode(run: Recording) -> Iterator[Finding]:
    masks = {event.call: event for event in run.all(MaskDrawn)}
    calls = validations(run)
    # Several passes over one input sample the dropout on purpose.
    sampling = {call.where.stack for call in calls if call.repeats}
    for call in calls:
        mask = masks.get(call.number)
        if call.where.stack in sampling:
            continue
        if mask is not None and not call.is_training:
            yield DropsInEvalMode(str(mask.where), call, is_warning=True)
        # Layers that are switched on again after `eval()` are meant to be.
        elif not call.is_switched_off and (mask or call.dropouts[0] or call.norms[0]):
            yield ValidatesInTrainingMode(str(call.where), call, is_warning=True)


CHECK = CheckSpec(
    "modes",
    fails_when="",
    warns_of="Training in eval mode after a validation or `from_pretrained`; a validation that "
    "draws dropout masks or moves BatchNorm's statistics",
    rule=check,
    measurement=NotingCalls,
    warnings=("mode",),
)
