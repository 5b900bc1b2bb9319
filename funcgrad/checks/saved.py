"""Judges two files of gradients, with or without their float64 replays."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from funcgrad.checks.files.align import aligned
from funcgrad.checks.files.precision import fits_in, working_unit
from funcgrad.checks.files.read import GradientFile, read_gradients
from funcgrad.checks.saved_causes import Files, proven_causes, replayed_causes
from funcgrad.checks.saved_replays import (
    SAVE_AGAIN,
    is_certain,
    is_vouched,
    require_plausible,
    require_replay,
)
from funcgrad.judge import rules
from funcgrad.judge.evidence import Evidence
from funcgrad.judge.reporting import report_of, summary_of
from funcgrad.report.data import Report, Verdict
from funcgrad.report.tables import listing

_NAMES = ("A", "B")
_HOW_TO_REPLAY = (
    "Only a float64 replay tells rounding from a bug. On each side, call "
    "funcgrad.save_gradients(model, route, batch, 'a.safetensors'), which also writes "
    "a.float64.safetensors. Then add --replay a.float64.safetensors b.float64.safetensors."
)


def compare_saved(
    paths: Sequence[Path],
    replay_paths: Sequence[Path] | None = None,
    autocast: torch.dtype | None = None,
) -> Report:
    """The verdict on two files. Raises `OSError` or `ValueError` for files that cannot have one."""
    loaded = aligned([read_gradients(path) for path in (*paths, *(replay_paths or ()))])
    files, replays = loaded[:2], loaded[2:]
    if not any(tensor.numel() for file in files for tensor in file.tensors):
        raise ValueError(
            f"neither {paths[0]} nor {paths[1]} holds a gradient: every entry is None or empty. "
            "Save them after backward() and before zero_grad()."
        )
    for file, replay in zip(files, replays, strict=False):
        require_replay(file, replay)
    units = [working_unit(file, autocast) for file in files]
    evidence = replace(Evidence.of(files[0].grads, files[1].grads, max(units)), units=units)
    report = _as_computed(evidence, files)
    if replays and report.verdict is not Verdict.NONFINITE:
        report = _replayed(evidence, files, replays, report)
    skipped = [
        f"Ignored in {file.path}, being no floating-point tensors: {listing(file.skipped)}."
        for file in files
        if file.skipped
    ]
    return replace(
        report,
        evidence=f"A is {paths[0]} and B is {paths[1]}. {report.evidence}",
        notes=(*report.notes, *skipped),
    )


def _as_computed(evidence: Evidence, files: Files) -> Report:
    verdict = rules.verdict_of(evidence)
    report = report_of(evidence, verdict, _NAMES, "No float64 replay was used.")
    if verdict is not Verdict.INCONCLUSIVE:
        return report
    findings = proven_causes(evidence, files)
    if not findings:
        return replace(report, notes=(*report.notes, _HOW_TO_REPLAY))
    wrong = {name for _, names in findings for name in names}
    return replace(
        report,
        verdict=Verdict.MISMATCH,
        summary=summary_of(Verdict.MISMATCH, _NAMES),
        causes=tuple(cause for cause, _ in findings),
        parameters={
            name: replace(row, verdict=Verdict.MISMATCH) if name in wrong else row
            for name, row in report.parameters.items()
        },
    )


def _replayed(evidence: Evidence, files: Files, replays: Files, plain: Report) -> Report:
    for side, replay in enumerate(replays):
        evidence.add_replay(side, files[side].grads, replay.grads)
        evidence.leaked |= bool(replay.provenance and replay.provenance.leaked)
    evidence.add_replay_gap(replays[0].grads, replays[1].grads, torch.float64)
    require_plausible(evidence, files, replays)
    _add_noise(evidence, replays)
    verdict, notes = rules.verdict_of(evidence), []
    unsure = [r for file, r in zip(files, replays, strict=True) if not is_vouched(file, r)]
    if unsure and verdict is Verdict.MISMATCH:
        for replay in unsure:
            if _is_only_widened(replay):
                if plain.verdict is Verdict.MISMATCH:
                    return plain
                raise ValueError(
                    f"{replay.path} holds only float32 values, so it was converted to float64 and "
                    f"not computed in it. {SAVE_AGAIN}"
                )
        if not is_certain(evidence):
            verdict = Verdict.INCONCLUSIVE
            notes.append(
                "The replays differ, but by so little that a float32 step left in them would "
                f"explain it. {SAVE_AGAIN}"
            )
    if unsure and verdict is Verdict.PRECISION_LOSS:
        notes.append(
            "This takes it on trust that each replay ran the same code as its partner. If the "
            "gradients were computed under autocast, say so with --autocast."
        )
    basis = f"Their float64 replays are {replays[0].path} and {replays[1].path}."
    report = report_of(evidence, verdict, _NAMES, basis, notes)
    if verdict is not Verdict.MISMATCH:
        return report
    return replace(report, causes=tuple(cause for cause, _ in replayed_causes(evidence, replays)))


def _add_noise(evidence: Evidence, replays: Files) -> None:
    """Use the saved noise where the judge would have measured it."""
    already_wide = max(evidence.units) == rules.DOUBLE
    if not (already_wide or rules.doubtful(evidence)):
        return
    for name, f in evidence.figures.items():
        f.noise = [r.provenance.noise[name] if r.provenance else 0.0 for r in replays]
        if already_wide:
            f.errors = list(map(max, f.errors, f.noise))


def _is_only_widened(replay: GradientFile) -> bool:
    tensors = [tensor for tensor in replay.tensors if tensor.any()]
    return bool(tensors) and all(fits_in(tensor, torch.float32) for tensor in tensors)
