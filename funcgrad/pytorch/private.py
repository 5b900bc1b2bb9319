"""The private PyTorch APIs in use, apart from those in `dynamo`, `inductor` and `functions`."""

from __future__ import annotations

import importlib
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from types import FrameType, FunctionType, SimpleNamespace
from typing import Any

import torch
import torch.utils.checkpoint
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
_signature = cache(inspect.signature)
update_scale = torch._amp_update_scale_


class TorchDispatchMode(_DispatchMode):
    """Sees every op below autograd, those of the backward pass too."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise `torch.compile` silently runs eagerly under the mode."""
        return True


@contextmanager
def unobserved() -> Iterator[None]:
    """Switch off every mode and autograd, so that an observer's own arithmetic is not observed."""
    with _C.DisableTorchFunction(), _disable_current_modes(), torch.no_grad():
        yield


without_function_modes: Callable[[], AbstractContextManager[Any]] = _C.DisableTorchFunction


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


is_transformed: Callable[[Tensor], bool] = _functorch.is_functorch_wrapped_tensor
"""Whether a tensor was made inside a `torch.func` transform."""


@contextmanager
def transforms_suspended() -> Iterator[None]:
    """Unlike `outside_transforms`, this lets any code run, `autograd.Function`s included."""
    with torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack():
        yield


def batched_like(plain: Tensor, batched: Tensor) -> Tensor:
    """`plain`, with dim 0 hidden by the same `vmap` that hides a dim of `batched`."""
    out: Tensor = _functorch._add_batch_dim(plain, 0, _functorch.maybe_get_level(batched))
    return out


def require_grad(tensor: Tensor) -> Tensor:
    """`requires_grad_()`, which a transform allows only to itself."""
    with torch._functorch.eager_transforms.enable_inplace_requires_grad(True):
        return tensor.requires_grad_()


def redirect_checkpoints(handler: Callable[..., Any]) -> Callable[[], None]:
    """Make `handler(start, preserve_rng_state, context_fn)` a non-reentrant checkpoint's generator.

    `start()` gives PyTorch's own. Returns what undoes that.
    """
    module, name = torch.utils.checkpoint, "_checkpoint_without_reentrant_generator"
    if hasattr(module, f"{name}_impl"):  # From torch 2.14 on.
        name += "_impl"
    original = getattr(module, name)

    def redirected(*args: Any, **kwargs: Any) -> Any:
        call = _signature(original).bind(*args, **kwargs)
        call.apply_defaults()
        options = call.arguments["preserve_rng_state"], call.arguments["context_fn"]
        return handler(partial(original, *args, **kwargs), *options)

    setattr(module, name, redirected)
    return partial(setattr, module, name, original)


def only_caches(context: object) -> bool:
    """Whether this is the forward context of a selective checkpoint."""
    return isinstance(context, torch.utils.checkpoint._CachingTorchDispatchMode)


def supports_vmap(function: Any) -> bool:
    base = torch.autograd.Function
    has_rule = function.generate_vmap_rule or function.vmap is not base.vmap
    return bool(has_rule) and function.setup_context is not base.setup_context


def is_hook_function(function: Any) -> bool:
    """Whether this `autograd.Function` is how a module's full backward hooks are attached."""
    return function is torch.nn.modules._functions.BackwardHookFunction


def is_custom_op(func: Any) -> bool:
    """Whether `func` is an operator that a library has registered."""
    packet = getattr(func, "overloadpacket", func)
    is_op = isinstance(packet, torch._ops.OpOverloadPacket)
    return is_op and not packet._qualified_op_name.startswith("aten::")


def function_modes() -> list[Any]:
    """The active `TorchFunctionMode`s, innermost last."""
    return list(torch.overrides._get_current_function_mode_stack())


function_modes_off: Callable[[], AbstractContextManager[None]] = _C.DisableTorchFunction


@contextmanager
def innermost_function_mode_off() -> Iterator[None]:
    with torch.overrides._pop_mode_temporarily():
        yield


def drop_dispatch_mode(mode: TorchDispatchMode, *_: Any) -> None:
    """Switch `mode` off, if it is the innermost, until the running autograd node has ended."""
    depth = _C._len_torch_dispatch_stack()
    if depth and _C._get_dispatch_stack_at(depth - 1) is mode:
        _C._pop_torch_dispatch_stack(None)


def called_by_autograd_engine(frame: FrameType | None) -> bool:
    """Whether no Python code lies between the engine and the callee of `frame`."""
    return frame is None or frame.f_code is torch.autograd.graph._engine_run_backward.__code__


def takes_memory(result: Tensor, args: Sequence[Any]) -> bool:
    """False if an op gave back its first argument, or a view of it."""
    first = args[0] if args else None
    if not isinstance(first, Tensor):
        return True
    base = first if first._base is None else first._base
    return result is not first and result._base is not base


def slots_of(module: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The live dicts that hold a module's own parameters and buffers."""
    return module._parameters, module._buffers


KEEP_SAVED_TENSORS = "torch._functorch.config.donated_buffer = False"
GROUPED_MM: Any = getattr(torch, "_grouped_mm", None)
SPARE_GENERATOR_BYTE = 24
"""In a CPU generator's state: the low byte of the twister's first word, which is never read."""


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
    function = getattr(node, "_forward_cls", None)
    return getattr(function, "stands_for", function)  # See `apply_at_this_level`.


@cache
def op_name(op: Any) -> str:
    """`add_` for `aten.add_.Tensor`."""
    return str(op._schema.name).partition("::")[2]


@cache
def argument_names(op: Any) -> tuple[str, ...]:
    return tuple(argument.name for argument in op._schema.arguments)


@cache
def written_names(op: Any) -> tuple[str, ...]:
    """The arguments that a dispatched op changes in place."""
    if op_name(op) in ("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"):
        return "running_mean", "running_var"  # Their schemas do not say so.
    arguments = op._schema.arguments
    return tuple(a.name for a in arguments if a.alias_info is not None and a.alias_info.is_write)


@cache
def composite_kernel(op: Any) -> Callable[..., Any] | None:
    """The kernel of an op that only calls other ops. Inference mode shows those to a mode whole."""
    if isinstance(op, torch._ops.HigherOrderOperator):
        return partial(_higher_order, op)
    if op.namespace == "fsdp":  # Copies, written in Python once for all devices.
        return partial(op._op_dk, _C.DispatchKey.CPU)
    key = _C.DispatchKey.CompositeImplicitAutograd
    if op.namespace == "prims":  # The compiler's own ops.
        return getattr(op, "impl_aten", None)
    if op.namespace != "aten" or not _C._dispatch_has_kernel(op.name()):
        return None
    has = partial(_C._dispatch_has_kernel_for_dispatch_key, op.name())
    if not has(key) or has("CPU") or has("CompositeExplicitAutograd"):
        return None
    return partial(op._op_dk, key)


def _higher_order(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Such as `cond` or flex attention. Their plain kernels assert that no mode is watching."""
    kernel = op.py_kernels.get(_C.DispatchKey.CompositeExplicitAutograd)
    if kernel is None:
        with unobserved():
            return op(*args, **kwargs)
    scope, name = getattr(kernel, "__globals__", {}), "_get_current_dispatch_mode"
    asked = {name: scope[name]} if name in scope else {}
    scope.update(dict.fromkeys(asked, lambda: None))
    try:
        return kernel(*args, **kwargs)
    finally:
        scope.update(asked)


def is_faking() -> bool:
    """Whether ops run on fake tensors, as when DTensor or the compiler works out shapes."""
    return _C._get_dispatch_mode(_C._TorchDispatchModeKey.FAKE) is not None


def sparse_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """The indices and values of a COO tensor, also of one that is not coalesced."""
    return tensor._indices(), tensor._values()


def is_zero_tensor(tensor: Tensor) -> bool:
    """Forward-mode autograd has zeros that own no memory."""
    return bool(tensor._is_zerotensor())


def negated_view(tensor: Tensor) -> Tensor:
    return torch._neg_view(tensor)


def wait_for(result: Any) -> None:
    """Let a collective end, given what its op returned."""
    for item in result if isinstance(result, (tuple, list)) else [result]:
        if isinstance(item, Tensor):
            torch.ops._c10d_functional.wait_tensor(item)
        elif isinstance(item, torch.ScriptObject):
            item.wait()  # type: ignore[attr-defined]


def recurrent_functions() -> Any:
    """The namespace from which `nn.LSTM` takes its function."""
    return torch._VF


def float32_precisions() -> list[tuple[Callable[[], Any], Callable[[Any], object]]]:
    """A getter and a setter for each `fp32_precision` switch, the general ones first."""
    scopes = [("generic", "all")]
    scopes += [(b, op) for op in ("all", "matmul", "conv", "rnn") for b in ("cuda", "mkldnn")]
    return [
        (partial(_C._get_fp32_precision_getter, *s), partial(_C._set_fp32_precision_setter, *s))
        for s in scopes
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


def communication_hooks(module: Any) -> list[tuple[Any, Any]]:
    """The hooks that a DistributedDataParallel has, each with its state."""
    return list(vars(module).get("_comm_hooks", ()))


def is_dtensor(tensor: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local_tensor(tensor: Any) -> Tensor:
    """This rank's plain tensor behind a DTensor, or behind a collective's pending result."""
    if is_dtensor(tensor):
        tensor = tensor._local_tensor
    plain: Tensor = tensor.elem if type(tensor).__name__ == "AsyncCollectiveTensor" else tensor
    return plain


def shard_offset(tensor: Any) -> tuple[int, ...]:
    """Where this rank's part of a DTensor begins in the whole."""
    utils = importlib.import_module("torch.distributed.tensor._utils")
    with unobserved():
        box = utils.compute_local_shape_and_global_offset
        return tuple(box(tensor.shape, tensor.device_mesh, tensor.placements)[1])


@contextmanager
def loaders_intercepted(
    collator: Callable[[Any], Any], deliver: Callable[[Any, bool, Callable[[], Any]], Any]
) -> Iterator[None]:
    """Every DataLoader collates with `collator(loader)`, and hands out what `deliver` returns.

    That is called with the loader, whether a pass over it begins, and the original fetch. Both get
    a stand-in for the loader, with its `dataset`, its `collate_fn`, and whether it is `batched`.
    """
    base: Any = torch.utils.data.dataloader._BaseDataLoaderIter
    start, advance = base.__init__, base.__next__

    def __init__(self: Any, loader: Any) -> None:
        start(self, loader)
        parts = {"collate_fn": self._collate_fn, "batched": self._auto_collation}
        self._intercepted = SimpleNamespace(dataset=loader.dataset, **parts)
        self._collate_fn = collator(self._intercepted)

    def __next__(self: Any) -> Any:
        if not hasattr(self, "_intercepted"):
            return advance(self)
        return deliver(self._intercepted, not self._num_yielded, partial(advance, self))

    base.__init__, base.__next__ = __init__, __next__
    try:
        yield
    finally:
        base.__init__, base.__next__ = start, advance


def saved_buffers(module: Any) -> dict[str, Tensor]:
    """A module's own buffers that its `state_dict` holds."""
    unsaved = module._non_persistent_buffers_set
    return {k: b for k, b in module.named_buffers(recurse=False) if k not in unsaved}


@contextmanager
def backward_calls(around: Callable[[Any, bool, Callable[[], Any]], Any]) -> Iterator[None]:
    """Run each backward pass through `around(roots, whether it writes to .grad, run)`."""
    variable: Any = torch.autograd.Variable
    engine = variable._execution_engine

    class Engine:
        def __getattr__(self, name: str) -> Any:
            return getattr(engine, name)

        def run_backward(self, roots: Any, *args: Any, **kwargs: Any) -> Any:
            run = partial(engine.run_backward, roots, *args, **kwargs)
            return around(roots, kwargs.get("accumulate_grad", False), run)

    variable._execution_engine = Engine()
    try:
        yield
    finally:
        variable._execution_engine = engine


@contextmanager
def leaving_no_mode() -> Iterator[None]:
    """A mode that is left inside a backward pass comes back when the engine restores its thread."""
    functions, dispatches = (
        torch._C._len_torch_function_stack(),
        torch._C._len_torch_dispatch_stack(),
    )
    try:
        yield
    finally:
        while torch._C._len_torch_function_stack() > functions:
            torch._C._pop_torch_function_stack()
        while torch._C._len_torch_dispatch_stack() > dispatches:
            torch._C._pop_torch_dispatch_stack(None)
