"""Saves a route's gradients and their replay, for `funcgrad diff` to judge elsewhere."""

from __future__ import annotations

import math
import os
import uuid
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import float64, nn

from funcgrad.checks.compare import new_trial
from funcgrad.checks.files.safetensors_file import Provenance, write_safetensors
from funcgrad.inputs.arguments import Names, Route, require_function
from funcgrad.judge.measure import Grads, combined, distance
from funcgrad.judge.nudge import Nudge
from funcgrad.judge.trial import Outcome, Trial
from funcgrad.pytorch.source import describe_error


def save_gradients(
    model: nn.Module,
    route: Route,
    batch: Any,
    path: str | os.PathLike[str],
    *,
    replay: str | os.PathLike[str] | bool = True,
    params: Names = None,
) -> tuple[Path, ...]:
    """Write the gradients that `route(model, batch)` leaves, and their float64 replay.

    `replay` is the second file's path. `True` puts `a.float64.safetensors` beside `a.safetensors`,
    and `False` saves no replay. Returns the paths written. No file is replaced until all are
    complete. The route runs once as it is and twice in float64, and the model is left as it was.

    >>> from tempfile import TemporaryDirectory
    >>> import torch
    >>> def route(model, x):
    ...     model(x).square().mean().backward()
    >>> model, x = nn.Linear(3, 1), torch.rand(8, 3)
    >>> with TemporaryDirectory() as folder:
    ...     paths = save_gradients(model, route, x, f"{folder}/a.safetensors")
    >>> [path.name for path in paths]
    ['a.safetensors', 'a.float64.safetensors']
    """
    require_function("route", route)
    paths = _targets(path, replay)
    trial = new_trial(model, (route, route), batch, params)
    working = trial.run(0)
    if all(grad is None for grad in working.grads.values()):
        raise ValueError(
            "route left no gradient in any parameter of model, so there is nothing to save. "
            "Call backward() in it, and do not clear .grad afterwards."
        )
    provenance = Provenance(uuid.uuid4().hex, False, working.unit, False, {})
    contents = [(working.grads, provenance)]
    if len(paths) == 2:
        wide, noise = _replay(trial, working.grads)
        provenance = replace(provenance, unit_roundoff=wide.unit, leaked=wide.leaked, noise=noise)
        contents = [(working.grads, provenance), (wide.grads, replace(provenance, is_replay=True))]
    _write_all(dict(zip(paths, contents, strict=True)))
    return paths


def _targets(path: Any, replay: Any) -> tuple[Path, ...]:
    first = _target("path", path)
    if replay is True:
        replay = first.with_name(f"{first.stem}.float64{first.suffix}")
    if replay is False or replay is None:
        return (first,)
    second = _target("replay", replay)
    if second.resolve() == first.resolve():
        raise ValueError(f"replay and path are both {str(first)!r}. Name two files.")
    return first, second


def _target(argument: str, value: Any) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{argument} is a {type(value).__name__}. Pass a file's path.")
    path = Path(value)
    if path.is_dir() or not path.parent.is_dir():
        raise ValueError(f"{argument} is {str(path)!r}. Name a file in a folder that exists.")
    return path


def _replay(trial: Trial, working: Grads) -> tuple[Outcome, dict[str, float]]:
    """The replay and its own noise, which the judge cannot measure later from a file."""
    try:
        wide = trial.run(0, float64)
    except Exception as error:
        raise ValueError(
            f"route fails in float64 ({describe_error(error)}). Pass replay=False to save the "
            "gradients alone, or use funcgrad.compare, which can judge without float64."
        ) from error

    def moved(other: Grads) -> dict[str, float]:
        return {name: distance(grad, other[name]) for name, grad in wide.grads.items()}

    noise = moved(trial.run(0, float64, nudge=Nudge(0)).grads)
    norm = combined(map(distance, wide.grads.values()))
    floor = max(combined(moved(working).values()) / 100, 2.0**-30 * norm)
    if (
        combined(noise.values()) > floor
        and combined(moved(trial.run(0, float64).grads).values()) > floor
    ):
        raise ValueError(
            "route gives other gradients when run again from the same weights, batch and random "
            "state, so it has no replay. Reset the counter, iterator or generator that it reads "
            "at its start, or pass replay=False."
        )
    return wide, {name: value for name, value in noise.items() if math.isfinite(value)}


def _write_all(contents: Mapping[Path, tuple[Grads, Provenance]]) -> None:
    drafts = {path: path.with_name(f".funcgrad-{uuid.uuid4().hex}.tmp") for path in contents}
    try:
        for path, draft in drafts.items():
            # safetensors makes its files private, and these are for other users' processes too.
            draft.touch()
            mode = draft.stat().st_mode
            write_safetensors(draft, *contents[path])
            draft.chmod(mode)
            with draft.open("r+b") as file:
                os.fsync(file.fileno())
        for path, draft in drafts.items():
            draft.replace(path)
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)
