"""Refuses a replay that is not in float64, or that cannot be the replay of its partner."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from funcgrad.checks.files.read import GradientFile
from funcgrad.checks.saved_causes import Files, fit_factor, is_clear
from funcgrad.judge import rules
from funcgrad.judge.evidence import Evidence
from funcgrad.judge.measure import combined, distance

SAVE_AGAIN = "Save each pair with funcgrad.save_gradients(model, route, batch, path)."


def require_replay(file: GradientFile, replay: GradientFile) -> None:
    """What the dtypes and the metadata rule out."""
    for name, grad in replay.grads.items():
        if grad is not None and grad.dtype.to_real() != torch.float64:
            raise ValueError(
                f"{replay.path} is no float64 replay: {name!r} is {grad.dtype}. {SAVE_AGAIN}"
            )
    if file.provenance and replay.provenance and file.provenance.pair != replay.provenance.pair:
        raise ValueError(
            f"{replay.path} was not saved together with {file.path}, so it is not its replay. "
            "The order is A B --replay A64 B64."
        )


def is_vouched(file: GradientFile, replay: GradientFile) -> bool:
    """Whether `save_gradients` made the replay, from the same state and entirely in float64."""
    return bool(file.provenance and replay.provenance and replay.provenance.is_replay)


def require_plausible(evidence: Evidence, files: Files, replays: Files) -> None:
    """What the numbers rule out."""
    for side, replay in enumerate(replays):
        if not math.isfinite(evidence.replay_norm(side)):
            raise ValueError(
                f"{replay.path} has a NaN or an infinity and {files[side].path} has none, so it "
                "cannot serve as the replay. Leave out --replay."
            )
    unsure = [side for side in (0, 1) if not is_vouched(files[side], replays[side])]
    if not unsure:
        return
    paths = [replay.path for replay in replays]
    if paths[0].samefile(paths[1]) and not evidence.identical:
        raise ValueError(f"--replay names {paths[0]} twice, but each route needs its own replay.")
    if all(100 * _apart([files[s], replays[1 - s]]) < evidence.error(s) for s in (0, 1)):
        raise ValueError(f"{paths[0]} and {paths[1]} are swapped. The order is --replay A64 B64.")
    errors = rules.relative_errors(evidence)
    for side in unsure:
        if errors[side] > rules.RUINED and not _may_be_rounding(
            evidence, side, [files[side], replays[side]]
        ):
            raise ValueError(
                f"{paths[side]} is {errors[side]:.0%} away from {files[side].path}, too far to "
                f"be taken for its replay from the same weights, batch and seed. {SAVE_AGAIN}"
            )


def _may_be_rounding(evidence: Evidence, side: int, pair: Files) -> bool:
    """Whether lost precision is a likelier reason than a wrong file for a distant replay."""
    fit = fit_factor(pair, list(evidence.figures))
    if fit is None:  # Everything underflowed, or the replay is empty.
        return evidence.replay_norm(side) > 0
    half = evidence.units[side] > rules.SINGLE
    if not half and fit.varied and is_clear(fit, rules.SINGLE):
        return False
    witnessed = rules.relative_errors(evidence)[1 - side] <= rules.RUINED
    aligned = fit.factor > 0 and fit.residual < 0.8
    return (witnessed and not rules.mismatched(evidence)) or (half and aligned)


def _apart(pair: Sequence[GradientFile]) -> float:
    return combined(distance(grad, pair[1].grads[name]) for name, grad in pair[0].grads.items())


def is_certain(evidence: Evidence) -> bool:
    """Whether some mismatch is too large for the noise or float32 steps of an unknown replay."""
    cautious = replace(evidence, leaked=True)
    settled = {name: replace(f, replay_gap=0.0) for name, f in evidence.figures.items()}
    return any(
        not rules.doubtful(replace(cautious, figures=settled | {name: evidence.figures[name]}))
        for name in rules.mismatched(cautious)
    )
