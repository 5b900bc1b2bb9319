"""The sentences in which an audit says what it looked at, and what came of that."""

from __future__ import annotations

from collections.abc import Sequence

from funcgrad.report.fields import Verdict

ALLOWED = "{code}, which was allowed: {where}."
REQUIRED = "the check `{name}` was asked for, and had to be skipped."
DROPOUT = (
    "The effect of dropout on the comparison in float64, which ran with dropout off. The other "
    "checks had it on."
)
DRAWS = (
    "The effect of dropout and other random numbers on the comparison in float64, which ran with "
    "them off or fixed. The other checks had the script's own."
)
ZERO_WEIGHTS = (
    "Whether gradients that are zero in step 1 grow later, as some of a fresh LoRA's do. If so, "
    "--step 3 checks them."
)
BATCH_NORM = (
    "{where} normalises with the statistics of its batch, so each sample's loss depends on the "
    "others. That is usual, and needs no change."
)
TORCH_WARNS = "PyTorch warned at {where}: {message}"
FAILED_LATER = "Later steps: the script stopped after step {step} ({error})."
RESTING = "The optimizer of {names} did not step in these steps. Try a later --step."
EARLIER_STEP = "Step {step} is the first with a NaN or an infinity, so that one was examined."
FIRST_FAULT = "The first fault is in step {step}, so that one was examined."
EVENTS_ONLY = "what the script did in the recorded steps."

SUMMARIES = {
    Verdict.MISMATCH: "the step's gradient is wrong",
    Verdict.PRECISION_LOSS: "rounding has ruined the gradient",
    Verdict.NONFINITE: "there is a NaN or an infinity in the gradient",
    Verdict.INCONCLUSIVE: "the audit cannot tell whether the step's gradient is right",
}
DIFFERS = {
    "regrouping": "the gradient changes when the same samples are put in other micro-batches",
    "against": "the gradient differs from that of the reference",
}


def passed(checks: int, warnings: int) -> str:
    if warnings:
        return f"{checks} checks found no fault, but {warnings} of them gave a warning."
    return f"{checks} checks found no fault."


def counted(number: int, noun: str) -> str:
    ending = "es" if noun.endswith(("ch", "ss")) else "s"
    return f"{number} {noun}{ending * (number != 1)}"


def precision(stored_in: Sequence[str], computed_in: Sequence[str], scale: float | None) -> str:
    text = f"{' and '.join(stored_in)} weights"
    others = [dtype for dtype in computed_in if dtype not in stored_in]
    if others:
        text += f", computing in {' and '.join(others)}"
    return text if scale is None else f"{text}, with the loss scaled by {scale:g}"
