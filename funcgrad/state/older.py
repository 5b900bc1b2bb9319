"""Puts back the models and optimizers that a function uses, and that `reach` did not find.

A function can get at a model through a registry, a cache or a name in a string. So each older one
is copied when the function first touches it. Those that it never touches cost no memory, and those
that only another thread uses are left alone.
"""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import DataLoader

from funcgrad.inputs.batch import tensors_in
from funcgrad.pytorch.dtensor import local_tensor
from funcgrad.pytorch.modes import unobserved
from funcgrad.pytorch.uses import HELPER_USES, MODULE_USES
from funcgrad.state.interrupts import uninterrupted
from funcgrad.state.reach import Reach, reach
from funcgrad.state.snapshot import Snapshot
from funcgrad.state.stand_ins import backed_up

_HELPERS = (Optimizer, LRScheduler, torch.amp.GradScaler, DataLoader)


class Older:
    """Make it before `gc.freeze`, which hides older objects. `found` is kept safe by the caller."""

    def __init__(self, found: Reach, is_own_thread: Callable[[], bool]) -> None:
        self._is_own_thread = is_own_thread
        known = set(map(id, found.modules))
        objects = _instances(nn.Module, *_HELPERS)
        self._modules = {
            id(m): m for m in objects if isinstance(m, nn.Module) and id(m) not in known
        }
        # A helper's attributes are noted now: `group["lr"] = 0` passes through no method.
        self._helpers = {
            id(helper): (helper, _attributes(helper))
            for helper in objects
            if isinstance(helper, _HELPERS)
        }
        optimizers = [o for o in objects if isinstance(o, Optimizer)]
        self._grads = {id(p): p.grad for o in optimizers for p in _parameters(o) if p.is_leaf}
        self._copied: dict[int, Tensor] = {id(tensor): tensor for tensor in found.tensors}
        self._undo = ExitStack()

    @contextmanager
    def kept(self) -> Iterator[None]:
        try:
            with ExitStack() as stack:
                stack.enter_context(register_optimizer_step_pre_hook(self._before_step))
                for name in (*HELPER_USES, *(MODULE_USES if self._modules else ())):
                    stack.enter_context(name.wrapped(self._used))
                yield
        finally:
            with uninterrupted(), torch.no_grad():
                self._undo.close()

    def _used(
        self, original: Callable[..., object], owner: object, /, *args: object, **kwargs: object
    ) -> object:
        if not torch.compiler.is_compiling():
            self._keep(owner)
        return original(owner, *args, **kwargs)

    def _before_step(self, optimizer: Optimizer, *_: object) -> None:
        if not torch.compiler.is_compiling():
            self._keep(optimizer)

    def _keep(self, owner: Any) -> None:
        if (id(owner) in self._modules or id(owner) in self._helpers) and self._is_own_thread():
            with unobserved(), torch.inference_mode(False):
                if id(owner) in self._modules:
                    self._keep_module(owner)
                else:
                    self._keep_helper(owner)

    def _keep_module(self, module: nn.Module) -> None:
        waiting, self._modules = self._modules, {}  # The walk itself uses modules.
        try:
            found = reach(module)
            for each in found.modules:
                waiting.pop(id(each), None)
            self._undo.callback(Snapshot(found).restore)
        finally:
            self._modules = waiting
        for tensor in found.tensors:
            if self._keep_tensor(tensor, tensor.grad):
                tensor.grad = None

    def _keep_helper(self, helper: object) -> None:
        self._undo.callback(self._helpers.pop(id(helper))[1])
        if isinstance(helper, LRScheduler):
            self._keep(helper.optimizer)
        elif isinstance(helper, Optimizer):
            state = tensors_in([list(each.values()) for each in helper.state.values()])
            rates = tensors_in([group.get("lr") for group in helper.param_groups])
            for tensor in (*_parameters(helper), *state, *rates):
                self._keep_tensor(tensor, self._grads.get(id(tensor)))
        elif not isinstance(helper, DataLoader):
            for tensor in tensors_in(list(vars(helper).values())):
                self._keep_tensor(tensor, None)

    def _keep_tensor(self, tensor: Tensor, grad: Tensor | None) -> bool:
        """False if it is safe already."""
        if id(tensor) in self._copied or tensor.layout != torch.strided or not tensor.is_leaf:
            return False
        self._copied[id(tensor)] = tensor
        self._undo.callback(setattr, tensor, "grad", grad)
        self._undo.enter_context(backed_up([local_tensor(tensor)]))
        if grad is not None and tensor.grad is grad:
            tensor.grad = grad.clone()
        return True


def _attributes(helper: object) -> Callable[[], None]:
    """A function that puts them back. A loader's are its persistent workers, and not its data."""
    if not isinstance(helper, DataLoader):
        return Snapshot(Reach(helpers=[helper])).restore
    before = dict(vars(helper))
    return lambda: vars(helper).update(before)


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [p for group in vars(optimizer).get("param_groups", ()) for p in group["params"]]


def _instances(*bases: type) -> list[object]:
    kinds, pending = set(), list(bases)
    while pending:
        kinds.add(pending[-1])
        pending += type.__subclasses__(pending.pop())
    objects = gc.get_objects()
    return list(compress(objects, map(kinds.__contains__, map(type, objects))))
