"""The private side of activation checkpointing, which funcgrad follows, changes or switches off."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import lru_cache, partial, wraps
from typing import Any, Protocol

import torch
from torch import Tensor

from funcgrad.pytorch.registry import TorchName

_FEATURE = "vectorizing checkpointed code"
_GENERATOR = TorchName(
    "torch.utils.checkpoint._checkpoint_without_reentrant_generator_impl",  # From torch 2.14 on.
    "torch.utils.checkpoint._checkpoint_without_reentrant_generator",
    needed_for=_FEATURE,
)
_CACHING = TorchName("torch.utils.checkpoint._CachingTorchDispatchMode", needed_for=_FEATURE)
_KEEPING = "a run with checkpoints switched off"
_REENTRANT = TorchName("torch.utils.checkpoint.CheckpointFunction.apply", needed_for=_KEEPING)
_ENTER = TorchName("torch.autograd.graph.saved_tensors_hooks.__enter__", needed_for=_KEEPING)
_EXIT = TorchName("torch.autograd.graph.saved_tensors_hooks.__exit__", needed_for=_KEEPING)
_COMPARING = "comparing a checkpoint's two runs"
_FORWARD = TorchName("torch.utils.checkpoint.CheckpointFunction.forward", needed_for=_COMPARING)
_SAVING = TorchName("torch.utils.checkpoint._checkpoint_hook.__init__", needed_for=_COMPARING)
_SAVING_AGAIN = TorchName(
    "torch.utils.checkpoint._recomputation_hook.__init__", needed_for=_COMPARING
)
_signature = lru_cache(maxsize=8)(inspect.signature)


def redirect_checkpoints(handler: Callable[..., Any]) -> Callable[[], None]:
    """Make `handler(start, preserve_rng_state, context_fn)` a non-reentrant checkpoint's generator.

    `start()` gives PyTorch's own. Returns what undoes that.
    """
    undo = ExitStack()
    if not _GENERATOR.exists:  # A transform then refuses the checkpoint's hooks itself.
        return undo.close
    original = _GENERATOR.value

    def redirected(*args: Any, **kwargs: Any) -> Any:
        call = _signature(original).bind(*args, **kwargs)
        call.apply_defaults()
        options = call.arguments["preserve_rng_state"], call.arguments["context_fn"]
        return handler(partial(original, *args, **kwargs), *options)

    undo.enter_context(_GENERATOR.patched(redirected))
    return undo.close


def reentrant_checkpoints(replacement: Callable[..., object]) -> AbstractContextManager[None]:
    """Call `replacement(function, preserve_rng_state, *args)` in place of each."""
    return _REENTRANT.patched(staticmethod(replacement))


@contextmanager
def without_checkpoints() -> Iterator[None]:
    """Nothing is recomputed, and new hooks on saved tensors have no effect."""

    def call(function: Callable[..., object], _: bool, *args: object) -> Any:
        return function(*args)

    with (
        _ENTER.patched(lambda _: None),
        _EXIT.patched(lambda *_: None),
        reentrant_checkpoints(call),
    ):
        yield


class Follower(Protocol):
    """Of one call of a checkpoint."""

    def note(self, tensor: Tensor) -> None:
        """One that it saves for the backward pass or, if it is reentrant, one that it returns."""

    def runs_again(self) -> None: ...


def following_checkpoints(called: Callable[[], Follower | None]) -> AbstractContextManager[object]:
    """Ask `called` at each checkpoint's call for someone who follows it."""
    followers: weakref.WeakKeyDictionary[object, Follower] = weakref.WeakKeyDictionary()

    def saving(original: Callable[..., None], hooks: Any, frame: object, *args: object) -> None:
        original(hooks, frame, *args)
        if follower := called():
            followers[frame] = follower
            _note_what_is_packed(hooks, follower)

    def saving_again(original: Callable[..., None], hooks: Any, frame: Any, *args: object) -> None:
        original(hooks, frame, *args)
        if follower := followers.get(frame()):
            follower.runs_again()
            _note_what_is_packed(hooks, follower)

    def forward(original: Callable[..., object], ctx: Any, function: Any, *args: object) -> object:
        follower = called() if any(ctx.needs_input_grad) else None
        return original(ctx, _noting_results(function, follower) if follower else function, *args)

    with ExitStack() as patches:
        for name, around in (_SAVING, saving), (_SAVING_AGAIN, saving_again), (_FORWARD, forward):
            patches.enter_context(name.wrapped(around))
        return patches.pop_all()


def _note_what_is_packed(hooks: Any, follower: Follower) -> None:
    pack = hooks.pack_hook

    def noting(tensor: Tensor) -> object:
        follower.note(tensor)
        return pack(tensor)

    hooks.pack_hook = wraps(pack)(torch.compiler.disable(noting))


def _noting_results(function: Callable[..., object], follower: Follower) -> Callable[..., object]:
    note, has_run = torch.compiler.disable(follower.note), False

    def noting(*args: object) -> object:
        nonlocal has_run
        if has_run:
            follower.runs_again()
        has_run, result = True, function(*args)
        for output in result if isinstance(result, tuple | list) else [result]:
            if isinstance(output, Tensor):
                note(output)
        return result

    return noting


def only_caches(context: object) -> bool:
    """Whether this is the forward context of a selective checkpoint."""
    return isinstance(context, _CACHING.cached)
