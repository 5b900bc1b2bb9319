"""Closes the gaps of a stateless call, in which `torch.func` would be silently wrong."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from funcgrad.gradients.engine import Unsupported
from funcgrad.inputs.batch import tensors_in
from funcgrad.pytorch.graph import BACKWARDS, leaves_of, nodes_of
from funcgrad.pytorch.private import physical, storage_key, transform_level
from funcgrad.pytorch.source import current_line, describe_error
from funcgrad.state.reach import Reach

_tensor: Any = Tensor
_REQUIRES_GRAD = _tensor.requires_grad.__get__
_EMBEDDINGS = {F.embedding, F.embedding_bag}
_OPERATORS = {f"__i{op}__" for op in ("add", "sub", "mul", "div", "truediv", "pow", "mod")}


def unsupported(what: str) -> Unsupported:
    line = current_line()
    return Unsupported(f"{what}, at {line}" if line else what)


def writes_in_place(func: Any, kwargs: Mapping[str, Any]) -> bool:
    """Whether the call changes its first argument, or its `out`."""
    name = getattr(func, "__name__", "")
    if name.endswith("__"):
        return name in _OPERATORS or name in ("__setitem__", "__set__")
    return name.endswith("_") or bool(kwargs.get("inplace")) or kwargs.get("out") is not None


class StatelessMode(TorchFunctionMode):
    """Swaps in the stand-in of a parameter that the code holds itself, and guards the real ones."""

    def __init__(self, substitutes: Mapping[int, Tensor], found: Reach) -> None:
        super().__init__()
        self._substitutes, self._found = substitutes, found
        self._trainable = {
            id(substitutes[id(t)])
            for t in found.tensors
            if t.requires_grad and id(t) in substitutes
        }
        self._copies: list[Tensor] = []
        self._level = transform_level()
        self._swallowed: str | None = None
        self._storages: set[int] | None = None

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        args = self._swapped(args)
        kwargs = dict(zip(kwargs, self._swapped(kwargs.values()), strict=True)) if kwargs else {}
        if func in BACKWARDS and transform_level() == self._level:
            raise unsupported("the loss takes a gradient itself")
        if func == _REQUIRES_GRAD and id(args[0]) in self._trainable:
            return True  # Also for a parameter that was not selected.
        if func is Tensor.register_hook and id(args[0]) in self._trainable:
            raise unsupported("the forward pass puts a hook on a parameter")
        if func in _EMBEDDINGS:
            if kwargs.get("max_norm") is not None:
                raise unsupported("an embedding with max_norm rewrites its weight")
            kwargs["sparse"] = False
        elif func is Tensor.requires_grad_ and transform_level() != self._level:
            pass  # A nested transform marks its own input.
        elif args and writes_in_place(func, kwargs):
            self._guard(kwargs.get("out", args[0]))
        try:
            return self.call(func, args, kwargs)
        except RuntimeError as error:
            self._swallowed = describe_error(error)
            raise

    def own(self, tensor: Tensor, original: Tensor) -> Tensor:
        """A copy of a piece of the batch, which the loss may write to and factors may keep."""
        copy = tensor.clone()
        if original.requires_grad:
            self._copies.append(copy)
            self._trainable.add(id(copy))
        return copy

    def call(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)

    def _swapped(self, values: Iterable[Any]) -> list[Any]:
        table = self._substitutes
        return [
            type(v)(self._swapped(v)) if type(v) in (list, tuple) else table.get(id(v), v)
            for v in values
        ]

    def _guard(self, written: Any) -> None:
        # Stand-ins share the parameters' memory: a copy would cost a tenth of the whole pass.
        if self._storages is None:
            self._storages = {storage_key(t) for t in self._found.tensors}
        for tensor in tensors_in(written):
            plain = physical(tensor)[0]
            if plain.layout == torch.strided and storage_key(plain) in self._storages:
                raise unsupported("the forward pass changes a parameter or a captured tensor")

    def run(self, forward: Callable[[], Any]) -> Any:
        with self:
            result = forward()
        if self._swallowed is not None:  # The code caught an error, and took another path.
            raise Unsupported(self._swallowed)
        return result


def refuse_scripted(modules: Iterable[nn.Module]) -> None:
    if any(isinstance(module, torch.jit.ScriptModule) for module in modules):
        raise Unsupported("TorchScript modules cannot be made stateless")


def refuse_leaks(loss: Tensor, params: Mapping[str, Tensor]) -> None:
    """The transform saw only stand-ins, so a graph to a real parameter is a use that it missed."""
    if loss.requires_grad:
        leaves = leaves_of(nodes_of(loss))
        for name, parameter in params.items():
            if id(parameter) in leaves:
                raise Unsupported(f"parameter {name!r} reaches the loss from outside the call")
