"""Finds the state that user code can touch: the model, and whatever its functions close over."""

from __future__ import annotations

import functools
import random
import sys
from collections import deque
from dataclasses import dataclass, field
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from funcgrad.pytorch.private import forward_hooks

_MAX_DEPTH = 6
_MAX_ITEMS = 2048  # A longer container is data, not state.
_MAX_LOOSE_BYTES = 2**26  # So is a larger tensor that belongs to no module.
_LIBRARIES = {"funcgrad", "torch", "numpy", "_pytest", *sys.stdlib_module_names} - {
    "types",
    "argparse",
}
_ATOMS = {bool, int, float, str, bytes, type(None)}
_MODULE_FIELDS = frozenset(vars(nn.Module()))
_STATEFUL = (torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler)
GENERATORS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)


@dataclass
class Reach:
    modules: list[nn.Module] = field(default_factory=list)
    helpers: list[Any] = field(default_factory=list)
    """Optimizers, schedulers and gradient scalers."""
    generators: list[Any] = field(default_factory=list)
    tensors: list[Tensor] = field(default_factory=list)
    """Parameters, buffers and loose leaf tensors."""
    containers: list[Any] = field(default_factory=list)
    """Dicts, lists and deques on the way, and the `__dict__` of other objects."""
    held: set[int] = field(default_factory=set)
    """The ids of tensors that something besides their module refers to, if only by id."""


def reach(model: nn.Module, *functions: object) -> Reach:
    found = Reach()
    seen: dict[int, object] = {}  # Holds each object, so that its id is not used again.
    queue: deque[tuple[Any, int]] = deque((root, 0) for root in (model, *functions))
    while queue:
        item, depth = queue.popleft()
        if depth and (type(item) is int or isinstance(item, Tensor)):
            found.held.add(item if type(item) is int else id(item))
        if type(item) in _ATOMS or id(item) in seen:
            continue
        seen[id(item)] = item
        if isinstance(item, Tensor):
            if _is_state(item, owned=depth == 0):
                found.tensors.append(item)
        elif isinstance(item, nn.Module):
            found.modules.append(item)
            owned = [
                *item.parameters(recurse=False),
                *item.buffers(recurse=False),
                *item.children(),
            ]
            queue.extendleft((child, 0) for child in reversed(owned))
            queue.extend((v, 1) for k, v in vars(item).items() if k not in _MODULE_FIELDS)
            queue.extend((hook, 1) for hook in forward_hooks(item))
        elif isinstance(item, GENERATORS):
            found.generators.append(item)
        elif isinstance(item, _STATEFUL):
            found.helpers.append(item)
            queue.extend((value, 1) for value in vars(item).values())
        elif depth < _MAX_DEPTH:
            queue.extend((child, depth + 1) for child in _children(item, found))
    return found


def _is_state(tensor: Tensor, owned: bool) -> bool:
    if nn.parameter.is_lazy(tensor) or not tensor.is_leaf or tensor.is_meta or tensor.is_nested:
        return False
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_inference():
        return False
    return owned or tensor.requires_grad or tensor.nbytes <= _MAX_LOOSE_BYTES


def _children(item: Any, found: Reach) -> list[Any]:
    if isinstance(item, (dict, list, tuple, set, deque)):
        if len(item) > _MAX_ITEMS:
            return []
        if isinstance(item, (dict, list, deque)):
            found.containers.append(item)
        return [*item, *item.values()] if isinstance(item, dict) else list(item)
    if isinstance(item, MethodType):
        return [item.__self__, item.__func__]
    if isinstance(item, functools.partial):
        return [item.func, *item.args, *item.keywords.values()]
    if isinstance(item, FunctionType):
        return _captured(item)
    if isinstance(item, (type, ModuleType)) or _in_library(type(item).__module__):
        return []
    attributes = getattr(item, "__dict__", None)
    return _children(attributes, found) if isinstance(attributes, dict) else []


def _captured(function: FunctionType) -> list[Any]:
    values = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for cell in function.__closure__ or ():
        try:
            values.append(cell.cell_contents)
        except ValueError:  # The variable has no value yet.
            continue
    module = str(function.__globals__.get("__name__"))
    if module.startswith("funcgrad."):  # Its containers collect results, and are not the user's.
        return [value for value in values if not isinstance(value, (dict, list))]
    if not _in_library(module):
        names = _global_names(function.__code__)
        values += [function.__globals__[name] for name in names if name in function.__globals__]
    return values


def _global_names(code: CodeType) -> list[str]:
    inner = (n for c in code.co_consts if isinstance(c, CodeType) for n in _global_names(c))
    return [*code.co_names, *inner]


def _in_library(module: object) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES
