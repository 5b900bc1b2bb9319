"""Every private PyTorch API that funcgrad uses. A new PyTorch release can only break this file."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.graph import Node
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.nn.utils import parametrize
from torch.utils._python_dispatch import TorchDispatchMode as _DispatchMode
from torch.utils._python_dispatch import _disable_current_modes

__all__ = ["BatchNorm"]

_C: Any = torch._C
_functorch: Any = _C._functorch


class TorchDispatchMode(_DispatchMode):
    """Sees every op below autograd, those of the backward pass too."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]


@contextmanager
def unobserved() -> Iterator[None]:
    """Switch off every mode and autograd, so that an observer's own arithmetic is not observed."""
    with _C.DisableTorchFunction(), _disable_current_modes(), torch.no_grad():
        yield


def swap_contents(a: Tensor, b: Tensor) -> None:
    """Exchange values, `.grad` and autograd state, while the Python objects stay the same."""
    torch.clear_autocast_cache()  # Its weak references would block the exchange.
    _C._swap_tensor_impl(a, b)


def rebind_hooks(tensor: Any) -> None:
    """Attach the hooks that the Python object lists to the contents that it now holds."""
    if tensor._backward_hooks is not None:
        tensor._backward_hooks = tensor._backward_hooks
    if tensor._post_accumulate_grad_hooks is not None:
        tensor._post_accumulate_grad_hooks = tensor._post_accumulate_grad_hooks


def gradient_hooks(tensor: Any) -> dict[int, Callable[[Tensor], Tensor | None]]:
    """The live dict behind `register_hook`."""
    hooks = tensor._backward_hooks
    return {} if hooks is None else hooks


def accumulate_hooks(tensor: Any) -> dict[int, Callable[[Tensor], Tensor | None]]:
    """The live dict behind `register_post_accumulate_grad_hook`."""
    hooks = tensor._post_accumulate_grad_hooks
    return {} if hooks is None else hooks


def version(tensor: Tensor) -> int:
    """Counts the in-place writes to a tensor."""
    return tensor._version


def alias(tensor: Tensor) -> Tensor:
    """The same memory under a new autograd node, and not a view that in-place ops would rebase."""
    out: Tensor = torch.ops.aten._unsafe_view(tensor, tensor.shape)
    return out


def transform_level() -> int:
    """How deep the current `torch.func` transform is nested; 0 outside of any."""
    return int(_functorch.maybe_current_level() or 0)


def physical(tensor: Tensor) -> tuple[Tensor, list[int]]:
    """The plain tensor under all `torch.func` wrappers, and the dims that `vmap` hides."""
    hidden = []
    while _functorch.is_functorch_wrapped_tensor(tensor):
        if _functorch.is_batchedtensor(tensor):
            hidden.append(_functorch.maybe_get_bdim(tensor))
        tensor = _functorch.get_unwrapped(tensor)
    return tensor, hidden


@contextmanager
def outside_transforms() -> Iterator[None]:
    with _C._DisableFuncTorch():
        yield


@contextmanager
def quiet_vmap() -> Iterator[None]:
    """Without the warning that `vmap` loops over one op: the user cannot act on it."""
    _functorch._set_vmap_fallback_warning_enabled(False)
    try:
        yield
    finally:
        _functorch._set_vmap_fallback_warning_enabled(True)


def next_sequence_number() -> int:
    """The number that the next autograd node made on this thread will get."""
    return int(_C._autograd._get_sequence_nr())


def sequence_number(node: Any) -> int:
    return int(node._sequence_nr())


def running_node() -> Node | None:
    """The autograd node whose backward is running, if any."""
    node: Node | None = _C._current_autograd_node()
    return node


def custom_function(node: Any) -> type[torch.autograd.Function] | None:
    """The `autograd.Function` that made `node`, or None for one of PyTorch's own ops."""
    return getattr(node, "_forward_cls", None)


def op_name(op: Any) -> str:
    """`add_` for `aten.add_.Tensor`."""
    return str(op._schema.name).partition("::")[2]


def written_arguments(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that a dispatched op changes in place."""
    return [
        args[i] if i < len(args) else kwargs.get(argument.name)
        for i, argument in enumerate(op._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]


def storage_key(tensor: Tensor) -> int:
    """Equal for tensors that share memory, for as long as that memory lives."""
    return int(tensor.untyped_storage()._cdata)


def output_shapes(node: Any) -> list[tuple[int, ...]]:
    """The shapes of the forward outputs of `node`."""
    return [tuple(metadata.shape) for metadata in node._input_metadata]


def see_through(function: Any) -> Callable[..., Any]:
    """One of PyTorch's Python functions, changed to run its body with a `TorchFunctionMode` on."""
    checks = dict.fromkeys(["has_torch_function", "has_torch_function_unary"], lambda _: False)
    scope = function.__globals__ | checks
    copy = FunctionType(function.__code__, scope, function.__name__, function.__defaults__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def load_compiler() -> None:
    """Dispatch modes import the compiler on first use, and it keeps what is patched then."""
    importlib.import_module("torch._dynamo")


def shares_memory(tensor: Tensor) -> bool:
    """Whether another tensor holds the same storage."""
    storage = tensor.untyped_storage()  # One reference; the tensor's is the second.
    return bool(_C._storage_Use_Count(storage._cdata) > 2)


def forward_hooks(module: Any) -> list[Any]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def parametrization_cache() -> dict[Any, Any]:
    """The weights that `parametrize.cached()` has computed so far."""
    return parametrize._cache


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def pass_for(tensor: Any, parameter: Tensor) -> None:
    """Make `tensor` an instance of `nn.Parameter`, with the attributes of `parameter`."""
    vars(tensor).update(vars(parameter), _is_param=True)
