"""The private APIs of Dynamo and AOTAutograd: seeing compiled calls, and compiling them anew."""

from __future__ import annotations

import copy
import importlib
import inspect
import sys
import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from types import CodeType, FrameType
from typing import Any, Protocol

import torch
from torch import nn

from funcgrad.pytorch.source import is_ours

Backend = Callable[[Any, Any], Any]
_MARK = "funcgrad"
_UNLIMITED = 2**20
_marked: weakref.WeakSet[CodeType] = weakref.WeakSet()


@cache
def _module(name: str) -> Any:
    """Importing the compiler takes seconds, so it waits until it is needed."""
    return importlib.import_module(f"torch.{name}")


class Call:
    """One call of something that `torch.compile` has wrapped."""

    def __init__(self, frame: FrameType, callback: Any) -> None:
        self._frame = frame
        self.callback = callback
        """What Dynamo does with each Python frame. It stands for the wrapper and its options."""
        self.graphs = 0
        """How many compiled graphs have run."""
        self.switches = 0

    @property
    def target(self) -> Any:
        """The module or function that was compiled."""
        target = self._frame.f_locals["fn"]
        if getattr(target, "__code__", None) is _inlining_code():
            target = inspect.getclosurevars(target).nonlocals["fn"]
        owner = getattr(target, "__self__", None)
        return owner if isinstance(owner, nn.Module) and "call" in target.__name__ else target

    @property
    def result(self) -> Any:
        return self._frame.f_locals.get("result")

    @property
    def backend(self) -> Backend:
        backend: Any = self.callback
        while hasattr(backend, "_torchdynamo_orig_backend"):
            backend = backend._torchdynamo_orig_backend
        found: Backend = backend
        return found


class Around(Protocol):
    def __call__(self, call: Call) -> AbstractContextManager[Any]: ...


@cache
def _inlining_code() -> Any:
    return _module("_dynamo.external_utils").wrap_inline(len).__code__


@contextmanager
def compiled_calls(around: Around, disposable: bool) -> Iterator[None]:
    """Run each compiled call inside `around(call)`, which may replace `call.callback`.

    What is compiled meanwhile does not count towards the recompile limit, if it is `disposable`.
    """
    frames, originals = _module("_dynamo.eval_frame"), _module("_dynamo.utils").orig_code_map
    choose, switch = frames._callback_from_stance, frames._maybe_set_eval_frame
    running: dict[FrameType, tuple[Call, ExitStack]] = {}
    # Without this, as in torch 2.9, no guard holds under a mode, and each call compiles anew.
    reuses = hasattr(torch._C._dynamo.guards, "set_is_in_mode_without_ignore_compile_internals")
    disposable = disposable or not reuses

    def choosing(callback: Any) -> Any:
        caller = sys._getframe(1)
        if callback in (None, False) or caller.f_code.co_name != "compile_wrapper":
            # Dynamo switches itself off around each graph that its rewritten code calls.
            if running and _code_calling(caller) in originals:
                for call, _ in running.values():
                    call.graphs += 1
            return choose(callback)
        call, stack = running[caller] = Call(caller, callback), ExitStack()
        stack.enter_context(around(call))
        chosen = choose(call.callback)
        return _Filter(chosen, disposable) if chosen else chosen

    def switching(callback: Any) -> Any:
        caller = sys._getframe(1)
        if caller in running:
            running[caller][0].switches += 1
            if running[caller][0].switches == 2:  # The wrapper sets it once, and puts it back.
                running.pop(caller)[1].close()
        return switch(callback)

    frames._callback_from_stance, frames._maybe_set_eval_frame = choosing, switching
    try:
        yield
    finally:
        frames._callback_from_stance, frames._maybe_set_eval_frame = choose, switch
        for _, stack in reversed(running.values()):
            stack.close()


def _code_calling(frame: FrameType) -> CodeType:
    """A backend may return its graph as a module, whose call takes a few frames."""
    files = (
        nn.Module.__call__.__code__.co_filename,
        nn.modules.module.__file__,
        frame.f_code.co_filename,
    )
    while frame.f_back is not None and frame.f_code.co_filename in files:
        frame = frame.f_back
    return frame.f_code


class _Filter:
    """A callback that leaves funcgrad's own hooks uncompiled."""

    def __init__(self, callback: Any, disposable: bool) -> None:
        self._torchdynamo_orig_backend = callback  # By this, Dynamo finds what it has cached.
        self._disposable = disposable

    def __call__(self, frame: Any, *args: Any, **kwargs: Any) -> Any:
        if is_ours(frame.f_code.co_filename):
            types = _module("_dynamo.types")
            skip = types.FrameExecStrategy(types.FrameAction.SKIP, types.FrameAction.SKIP)
            return types.ConvertFrameReturn(frame_exec_strategy=skip)
        if not self._disposable:
            return self._torchdynamo_orig_backend(frame, *args, **kwargs)
        limits = {"recompile_limit": _UNLIMITED, "accumulated_recompile_limit": _UNLIMITED}
        with _module("_dynamo").config.patch(limits):
            result = self._torchdynamo_orig_backend(frame, *args, **kwargs)
        if result.guarded_code is not None:
            # The limit only counts the entries that were made for the objects in the frame.
            result.guarded_code.guard_manager.id_matched_objs[_MARK] = weakref.ref(_Filter)
            _marked.add(frame.f_code)
        return result


def drop_disposable() -> None:
    """Free the compiled code of the functions that only funcgrad has compiled."""
    frames = _module("_dynamo.eval_frame")
    for code in list(_marked):
        entries = frames._debug_get_cache_entry_list(code)
        if all(_MARK in entry.guard_manager.id_matched_objs for entry in entries):
            del entries
            frames.reset_code(code)
            _marked.discard(code)


class Recompiled:
    """A call's callback with another backend. It shares nothing with what is compiled already."""

    def __init__(self, call: Call, backend: Backend) -> None:
        def unique(graph: Any, inputs: Any) -> Any:
            return backend(graph, inputs)

        convert = call.callback._torchdynamo_orig_backend._clone_with_backend(unique)
        wrap = _module("_dynamo.convert_frame").catch_errors_wrapper
        self._torchdynamo_orig_backend = wrap(convert, call.callback.hooks)
        self._shapes = copy.deepcopy(_module("_dynamo.pgo").get_code_state())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Dynamo makes a size dynamic once it has seen two. The user's code must not see ours."""
        profile = _module("_dynamo.pgo")
        theirs, profile._CODE_STATE = profile._CODE_STATE, self._shapes
        try:
            return self._torchdynamo_orig_backend(*args, **kwargs)
        finally:
            profile._CODE_STATE = theirs


@contextmanager
def uncompiled() -> Iterator[None]:
    """As the stance "force_eager", which cannot be set from inside a compiled call."""
    frames = _module("_dynamo.eval_frame")
    before, frames._stance = frames._stance, frames.DynamoStance("force_eager")
    try:
        yield
    finally:
        frames._stance = before


@contextmanager
def without_function_modes() -> Iterator[None]:
    """Dynamo would compile anew for funcgrad's function modes, and trace into them."""
    modes = torch.overrides._get_current_function_mode_stack()
    _set_function_modes([m for m in modes if not type(m).__module__.startswith("funcgrad.")])
    try:
        yield
    finally:
        _set_function_modes(modes)


def _set_function_modes(modes: list[Any]) -> None:
    _module("_dynamo.utils").set_torch_function_mode_stack(modes)


@contextmanager
def uncached() -> Iterator[None]:
    """The graph caches on disk know nothing of changed decompositions, passes or lowerings."""
    autograd = {"enable_autograd_cache": False, "enable_remote_autograd_cache": False}
    inductor = {"fx_graph_cache": False, "fx_graph_remote_cache": False}
    with _module("_functorch.config").patch(autograd), _module("_inductor.config").patch(inductor):
        yield


def backend_name(backend: Any) -> str:
    return str(getattr(backend, "compiler_name", None) or getattr(backend, "__name__", backend))


def named_backend(name: str) -> Backend:
    backend: Backend = _module("_dynamo").lookup_backend(name)
    return backend


def with_option(backend: Any, option: str, value: bool) -> Backend:
    """Inductor with one more option. Other backends have none, and stay as they are."""
    changed: Backend = copy.copy(backend)
    if backend_name(backend) == "inductor" and hasattr(backend, "config"):
        vars(changed)["config"] = {**backend.config, option: value}
    return changed


def without_dropout(backend: Backend) -> Backend:
    """Dropout's factor becomes a constant of the backward graph, so it has to go before that."""
    dropout: Any = torch.ops.aten.dropout.default

    def compiling(graph: Any, inputs: Any) -> Any:
        kernels = dict(dropout.py_kernels)
        dropout.py_kernels.update(dict.fromkeys(kernels, lambda x, p, train: x.clone()))
        dropout._dispatch_cache.clear()
        try:
            return backend(graph, inputs)
        finally:
            dropout.py_kernels.update(kernels)
            dropout._dispatch_cache.clear()

    return compiling


def decomposing(only: Collection[str], used: dict[str, None]) -> Backend:
    """AOTAutograd with Inductor's decompositions, or `only` some, and nothing else of Inductor."""

    def noting(name: str, decomposition: Callable[..., Any]) -> Callable[..., Any]:
        def noted(*args: Any, **kwargs: Any) -> Any:
            result = decomposition(*args, **kwargs)
            if result is not NotImplemented:
                used[name] = None
            return result

        return noted

    every = _module("_inductor.decomposition").select_decomp_table()
    table = {op: noting(str(op), f) for op, f in every.items() if not only or str(op) in only}
    plain = _module("_dynamo.backends.debugging").boxed_nop
    build = _module("_dynamo.backends.common").aot_autograd
    backend: Backend = build(fw_compiler=plain, bw_compiler=plain, decompositions=table)
    return backend
