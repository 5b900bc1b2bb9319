"""The sentences in which an audit says what it looked at, and what it could not."""

from __future__ import annotations

from collections.abc import Sequence

from funcgrad.report.fields import Verdict

_COMPARE = "Use --against with a command that takes the same samples in one batch."

OBSTACLES = {
    "no loader": "the step's samples do not come from a DataLoader",
    "untraced": "no batch of a DataLoader could be followed to the loss, or its samples cannot be "
    "pickled",
    "random collator": "the collator draws random numbers, which would not follow the samples",
    "overlap": "the ranks share some of their batches, but not all",
    "partly used": "the step uses only a part of the batch that the DataLoader gave",
    "unfit": "the collator refuses the samples in other groups ({error})",
    "coupled": "the samples of a batch act on each other, which was allowed",
    "one sample": "the DataLoader gave the step one sample, or one ready-made batch",
}
REGROUPING_SKIPPED = (
    "Weighting, sample coupling and a common factor, that is, how micro-batches and ranks are "
    "combined: {obstacle}, so there was nothing to deal again. " + _COMPARE
)
NOT_REGROUPED = (
    "Means over each micro-batch's own tokens, and sample coupling: each micro-batch is one sample "
    "or one ready-made batch, so a deal only changes their order. " + _COMPARE
)
ONE_BATCH = (
    "Accumulation and data parallelism: the step has one backward pass on one batch, so a deal "
    "only changes the order of its samples."
)
COMMON_FACTOR = (
    "A factor common to all samples, such as a loss that is not divided by the number of "
    "micro-batches, survives any deal. " + _COMPARE
)
SAME_DATA = "All ranks were given the same samples. For data parallelism, use a DistributedSampler."
DROPOUT = "Randomness: dropout was switched off during the step."
DRAWS = "Randomness: dropout was switched off during the step, and its other draws were fixed."
CLEARING = "Whether the gradients are cleared after the step: {why}."
ZERO_WEIGHTS = "A later step, such as --step 3, also checks the gradients that are still zero."
SPLIT_BY_HAND = (
    "Whether the ranks agree on the gradients of {names}: they hold different weights there, "
    "which were taken for shards."
)

_SUMMARIES = {
    Verdict.ROUNDING: "the step's gradient is the same, up to rounding, with its samples dealt "
    "differently.",
    Verdict.MISMATCH: "the step's gradient depends on how its samples are dealt over micro-batches "
    "and ranks.",
    Verdict.PRECISION_LOSS: "rounding has damaged the step's gradient.",
    Verdict.NONFINITE: "there is a NaN or an infinity in the step's gradient.",
    Verdict.INCONCLUSIVE: "the evidence cannot tell whether the step's gradient is right.",
}
FAULT = "the training step has a fault."


def summary(verdict: Verdict, was_regrouped: bool) -> str:
    if verdict.ok and not was_regrouped:
        return "the step's gradient is its float64 value up to rounding. It had no second route."
    return _SUMMARIES[verdict]


def counted(number: int, noun: str) -> str:
    ending = "es" if noun.endswith(("ch", "ss")) else "s"
    return f"{number} {noun}{ending * (number != 1)}"


def precision(stored_in: Sequence[str], computed_in: Sequence[str], scale: float | None) -> str:
    text = f"{' and '.join(stored_in)} weights"
    others = [dtype for dtype in computed_in if dtype not in stored_in]
    if others:
        text += f", computing in {' and '.join(others)}"
    return text if scale is None else f"{text}, with the loss scaled by {scale:g}"
