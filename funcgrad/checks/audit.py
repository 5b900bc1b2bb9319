"""Checks one optimizer step of a training script, with no line of the script changed."""

from __future__ import annotations

import math
import os
import signal
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import torch.distributed as dist

from funcgrad.auditing import regroup
from funcgrad.auditing.against import align, shared_names
from funcgrad.auditing.coverage import described, left_out, limits_of_regrouping
from funcgrad.auditing.error import ScriptError, Unfit
from funcgrad.auditing.launch.call import Call
from funcgrad.auditing.launch.command import Command
from funcgrad.auditing.launch.machines import Leading, on_shared_folder
from funcgrad.auditing.launch.workspace import handling, temporary_workspace, writable_paths
from funcgrad.auditing.processes import require_posix
from funcgrad.auditing.script import Launcher, Script, Setting
from funcgrad.auditing.source import Borrowing, SameConstants, ScriptSource, Unobserved
from funcgrad.checks.examine import Allow, examine, switched_off
from funcgrad.inputs.arguments import require_choice
from funcgrad.judge.allowances import FLOOR
from funcgrad.judge.experiments import run_experiments
from funcgrad.report import audit as words
from funcgrad.report.data import Report
from funcgrad.report.fields import Verdict
from funcgrad.report.progress import progress_bar
from funcgrad.runs.finding import Finding
from funcgrad.runs.measure import combined, distance
from funcgrad.runs.request import REPLAY
from funcgrad.runs.run import Pair, Source, Unavailable

Train = Sequence[str | os.PathLike[str]] | Callable[[], object]

_SWITCHES = ("randomness", "sample_coupling")
_FAULTS = ("not_optimized", "unsynced")


def audit(
    train: Train,
    *,
    against: Train | None = None,
    step: int = 1,
    allow: Allow = (),
    timeout: float | None = None,
    shared: str | os.PathLike[str] | None = None,
    writable: Sequence[str | os.PathLike[str]] | str | os.PathLike[str] = (),
    progress: Callable[[str], None] | None = None,
) -> Report:
    """Run a training script up to optimizer step `step`, a few times, and judge that step.

    `train` is a command as a list of words, or a callable that builds and trains. The step's
    gradient is compared with that of `against`, or else with its own when the samples are dealt
    differently over micro-batches and ranks. `timeout` limits each start, in seconds. `shared` is
    a folder that all machines see, and `progress` is told of each start. What the script writes
    is thrown away, except under the paths in `writable`.

    Raises `ScriptError` if the script fails, or does not reach the step.
    """
    require_posix()
    given = {"train": train} if against is None else {"train": train, "against": against}
    paths = writable_paths(writable)
    launchers = [_launcher(name, value, paths) for name, value in given.items()]
    codes = _checked(step, allow, timeout)
    # Otherwise a scheduler's or a terminal's signal would end this process before it cleans up.
    with (
        handling(signal.default_int_handler, signal.SIGTERM, signal.SIGHUP),
        progress_bar(None, "audit", "run", show=progress is None) as bar,
    ):
        announce = progress or bar.set_description_str
        judged = partial(_audit, step=step, codes=codes, timeout=timeout, announce=announce)
        if shared is None:
            with temporary_workspace() as folder:
                return judged(launchers, folder)
        commands = [launcher for launcher in launchers if isinstance(launcher, Command)]
        if len(commands) < len(launchers) or not Path(shared).is_dir():
            raise ValueError(
                f"shared is {str(shared)!r}, but it must be a folder that exists, and only "
                "goes with commands."
            )
        leading = [Leading(command, index) for index, command in enumerate(commands)]
        return on_shared_folder(Path(shared), commands, partial(judged, leading))


def _launcher(name: str, train: Any, writable: Sequence[Path]) -> Launcher:
    if callable(train):
        if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
            raise ValueError(
                f"{name} is a callable, and this process is one rank of several. Audit the "
                "command that starts the ranks instead."
            )
        return Call(train, writable)
    is_list = isinstance(train, Sequence) and not isinstance(train, str | bytes)
    if not (is_list and train and all(isinstance(w, str | os.PathLike) for w in train)):
        raise TypeError(
            f"{name} is {train!r:.80}, but it must be a command as a list of words, such as "
            "['python', 'train.py'], or a callable that builds a model and trains it."
        )
    return Command([os.fspath(word) for word in train], writable)


def _checked(step: Any, allow: Allow, timeout: Any) -> list[str]:
    if type(step) is not int or step < 1:
        raise ValueError(f"step is {step!r}, but it must be a whole number. The first step is 1.")
    if timeout is not None and not (isinstance(timeout, int | float) and 0 < timeout < math.inf):
        raise ValueError(f"timeout is {timeout!r}, but it must be a positive number of seconds.")
    codes = list(allow) if isinstance(allow, Iterable) and not isinstance(allow, str) else [allow]
    for code in codes:
        require_choice("an item of allow", code, [*_SWITCHES, *_FAULTS])
    return codes


def _audit(
    launchers: Sequence[Launcher],
    folder: Path,
    step: int,
    codes: Sequence[str],
    timeout: float | None,
    announce: Callable[[str], None],
) -> Report:
    interventions = tuple(switched_off([code for code in codes if code in _SWITCHES]))
    setting = Setting(folder, step, timeout, interventions, announce, count(1))
    cautions = dict.fromkeys(sentence for launcher in launchers for sentence in launcher.cautions)
    for sentence in cautions:
        announce(sentence)
    if len(launchers) == 1:
        report = _against_regrouped(Script(launchers[0], setting, "the script"), codes)
    else:
        script, other = map(Script, launchers, [setting] * 2, ["the script", "the reference"])
        report = _against_another_script(script, other, codes)
    return replace(report, notes=(*report.notes, *cautions))


def _against_regrouped(script: Script, codes: Sequence[str]) -> Report:
    script.run_first()
    step = script.first_run
    own = _as_first_run(script)
    if len(regroup.samples_of(step.batches_by_rank)) < 2:
        return _regrouped(own, None, limits_of_regrouping(step), codes)
    feeds = regroup.filled(step.batches_by_rank, regroup.regrouped(step.batches_by_rank))
    other = ScriptSource(script, feeds, "with its samples dealt differently")
    try:
        if step.run.compilation and math.isfinite(combined(map(distance, step.run.grads.values()))):
            other.try_eagerly(own)
        report = _regrouped(own, other, limits_of_regrouping(step), codes)
        coupled = [cause.code for cause in report.causes] == ["sample_coupling"]
        if "sample_coupling" not in codes or not (coupled or report.verdict == "inconclusive"):
            return report
        obstacle = words.OBSTACLES["coupled"]
    except Unfit as error:
        obstacle = words.OBSTACLES["unfit"].format(error=error)
    return _regrouped(own, None, [words.REGROUPING_SKIPPED.format(obstacle=obstacle)], codes)


def _regrouped(
    own: ScriptSource, other: ScriptSource | None, limits: Sequence[str], codes: Sequence[str]
) -> Report:
    script = own.script
    sources = SameConstants(own), SameConstants(Borrowing(own, other))
    pair = Pair(sources, (script.name, script.name), _pieces(script), regrouped=True)
    report = _examined(pair, [own], codes)
    if report.summary != words.FAULT:
        report = replace(report, summary=words.summary(report.verdict, other is not None))
    unchecked = (*limits, *report.unchecked)
    report = replace(report, audited=f"{described(script)}.", unchecked=unchecked)
    if other is None:  # There was only one gradient.
        return replace(report, sensitivity=None, gap=None, replay_gap=None)
    return report


def _against_another_script(script: Script, other: Script, codes: Sequence[str]) -> Report:
    alignment = align(script, other)
    sides = [_as_first_run(other), replace(_as_first_run(script), doubts=tuple(alignment.doubts))]
    sources: list[Source] = shared_names(script, other, list(sides))
    pair = Pair((sources[0], sources[1]), (other.name, script.name), _pieces(script))
    report = _examined(pair, sides[::-1], codes)
    audited = f"{described(script)}. The reference: {described(other)}."
    return replace(report, audited=audited, notes=(*alignment.notes, *report.notes))


def _as_first_run(script: Script) -> ScriptSource:
    batches_by_rank = script.first_run.batches_by_rank
    return ScriptSource(
        script, regroup.filled(batches_by_rank, regroup.samples_of(batches_by_rank))
    )


def _pieces(script: Script) -> str:
    ranks = script.first_run.data_ranks
    if len(ranks) == 1:
        return "micro-batches"
    return "ranks" if ranks[0].passes == 1 else f"micro-batches of {len(ranks)} ranks"


def _examined(pair: Pair, sides: Sequence[ScriptSource], codes: Sequence[str]) -> Report:
    """`sides` are the scripts as they are written, the audited one first."""
    seen = [fault for side in sides for fault in _faults(side, side is not sides[0])]
    faults = [fault for fault in seen if fault.code not in codes]
    # These make any two gradients differ, so nothing can be told behind them.
    hidden = any(f.code == "unsynced" or "clips each micro-batch" in f.claims for f in faults)
    if any(fault.code == "unsynced" and fault not in faults for fault in seen) and pair.regrouped:
        pair = replace(pair, sources=(pair.sources[0], Borrowing(pair.sources[0], None)))
    if _needs_probes(pair, sides):
        for side in sides:
            side.script.probes = 1 if pair.regrouped else 2
    report = examine(pair, [code for code in codes if code in _SWITCHES], faults, not hidden)
    if report.verdict is Verdict.MISMATCH:
        agree = all(row.verdict is not Verdict.MISMATCH for row in report.parameters.values())
        report = replace(report, summary=words.FAULT if agree else report.summary)
    allowed = [f"{f.code}, which was allowed: {f.where}." for f in seen if f not in faults]
    unchecked = [*report.unchecked, *allowed, *(s for side in sides for s in left_out(side.script))]
    if any("zero on both" in sentence for sentence in unchecked):
        unchecked.append(words.ZERO_WEIGHTS)
    starts = " and ".join(words.counted(side.script.starts, "start") for side in sides)
    return replace(
        report,
        evidence=f"{starts}; {report.evidence}",
        unchecked=tuple(dict.fromkeys(unchecked)),
    )


def _needs_probes(pair: Pair, sides: Sequence[ScriptSource]) -> bool:
    """Whether the replays are so close that rounding which they still hold may explain it."""
    first, second = map(Unobserved, pair.sources)
    plain = replace(pair, sources=(first, second)).under(*sides[0].script.setting.interventions)
    return run_experiments(plain).ruling.reason == "unprobed"


def _faults(side: ScriptSource, is_reference: bool) -> list[Finding]:
    step = side.script.first_run
    if all(grad is None for grad in step.run.grads.values()):
        raise ScriptError(
            f"At step {side.script.setting.step} of {side.script.name}, no parameter has a "
            "gradient. Look for a missing backward(), or a zero_grad() between it and step()."
        )
    faults = step.faults
    if len(step.records) > 1 and math.isfinite(combined(map(distance, step.run.grads.values()))):
        # Ranks that each compute the same gradient may round it differently.
        tolerance = math.sqrt(step.run.unit)
        with suppress(Unavailable):
            replay = side.step(REPLAY.under(*side.script.setting.interventions))
            if not replay.run.kernels:
                step, tolerance = replay, FLOOR
        faults = [*step.unsynced(tolerance), *faults]
    if is_reference:
        return [replace(fault, where=f"{fault.where}, in the reference") for fault in faults]
    return faults
