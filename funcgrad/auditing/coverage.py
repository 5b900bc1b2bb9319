"""What an audit looked at, and what it did not."""

from __future__ import annotations

from funcgrad.auditing.regroup import distinct, samples_of
from funcgrad.auditing.script import Script
from funcgrad.auditing.step import Step
from funcgrad.report import audit as words
from funcgrad.report.tables import listing


def described(script: Script) -> str:
    step = script.first_run
    survey, ranks = step.surveys[0], len(step.records)
    batches = [batch for own in distinct(step.batches_by_rank) for batch in own]
    if any(batch.ready_made for batch in batches) or not batches:
        samples = f"{words.counted(step.inputs.rows, 'sample')} (rows given to the model)"
    else:
        samples = words.counted(len(samples_of(step.batches_by_rank)), "sample")
    count, fed = step.records[0].passes or 1, len(step.batches_by_rank[0])
    passes = words.counted(count, "backward pass" if 0 < fed < count else "micro-batch")
    where = "on 1 rank" if ranks == 1 else f"on each of {ranks} ranks"
    text = f"step {script.setting.step}, with {samples} in {passes} {where}; "
    text += words.precision(survey.stored_in, survey.computed_in, survey.scale)
    if survey.skips:
        text += f", after {words.counted(survey.skips, 'attempt')} that the GradScaler skipped"
    return text


def limits_of_regrouping(step: Step) -> list[str]:
    batches = [batch for own in distinct(step.batches_by_rank) for batch in own]
    if len(samples_of(step.batches_by_rank)) < 2:
        return [
            words.REGROUPING_SKIPPED.format(obstacle=words.OBSTACLES[step.obstacle or "one sample"])
        ]
    if all(len(batch.samples) == 1 for batch in batches):
        return [words.NOT_REGROUPED, words.COMMON_FACTOR]
    if len(batches) == 1 and step.records[0].passes <= 1:
        return [words.ONE_BATCH, words.COMMON_FACTOR]
    return [words.COMMON_FACTOR]


def left_out(script: Script) -> list[str]:
    step, sentences = script.first_run, []
    if any(survey.calmed for survey in step.surveys):
        sentences.append(words.DRAWS)
    elif any(survey.drops for survey in step.surveys):
        sentences.append(words.DROPOUT)
    reasons = [after_step.cut_short for after_step in step.after_steps]
    if not reasons or any(reasons):
        why = max(reasons, default="the script failed, or ran out of time, before its next step")
        sentences.append(words.CLEARING.format(why=why))
    if step.split_by_hand:
        sentences.append(words.SPLIT_BY_HAND.format(names=listing(step.split_by_hand)))
    if len(step.records) > len(step.data_ranks) == 1 and step.inputs.calls and not step.is_sharded:
        sentences.append(words.SAME_DATA)
    return sentences
