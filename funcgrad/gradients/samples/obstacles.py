"""Finds the smallest part of a model that `vmap` cannot run."""

from __future__ import annotations

import traceback
from typing import Any

import torch
from torch import nn

from funcgrad.pytorch.autograd import custom_function
from funcgrad.pytorch.ops import is_custom_op

Obstacles = dict[Any, str]
"""Why each kind of module, `autograd.Function` or operator runs sample by sample."""


def is_part(module: nn.Module, model: nn.Module) -> bool:
    """A module that holds all parameters would only be a loop by another name."""
    return len(list(module.parameters())) < len(list(model.parameters()))


def next_obstacle(error: BaseException, model: nn.Module, known: Obstacles) -> Any:
    """The innermost part that was running, outside those that already run apart; or None."""
    own = set(model.modules())
    found = None
    # Not the frame that caught it: reading its variables would tie the error into a cycle.
    for frame, _ in list(traceback.walk_tb(error.__traceback__))[1:]:
        variables = frame.f_locals
        owner, function = variables.get("self"), variables.get("cls")
        part: Any = None
        if isinstance(owner, nn.Module):
            if owner in own and is_part(owner, model):
                part = type(owner)  # Modules of one class usually fail alike.
        elif isinstance(owner, torch.autograd.function.BackwardCFunction):
            part = custom_function(owner)
        elif isinstance(function, type) and issubclass(function, torch.autograd.Function):
            part = function
        elif is_custom_op(variables.get("func")):
            part = variables["func"]
        if part is None or _is_plumbing(part):
            continue
        if part in known:
            break
        found = part
        if not (isinstance(part, type) and issubclass(part, nn.Module)):
            break  # What runs inside a Function or an operator has no gradient of its own.
    return found


def _is_plumbing(part: Any) -> bool:
    home = str(getattr(part, "__module__", ""))
    return isinstance(part, type) and home.startswith(("funcgrad.", "torch.utils.checkpoint"))


def describe(obstacles: Obstacles) -> str:
    names = ", ".join(str(getattr(part, "__name__", part)) for part in obstacles)
    verb = "runs" if len(obstacles) == 1 else "run"
    return f"{names} {verb} sample by sample: {next(iter(obstacles.values()))}"
