"""The private side of activation checkpointing, which funcgrad follows, changes or switches off."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from funcgrad.pytorch.registry import TorchName
from funcgrad.pytorch.saved import Follow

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
_FORWARD = TorchName(
    "torch.utils.checkpoint.CheckpointFunction.forward", needed_for="comparing a checkpoint's runs"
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


def following_reentrant_checkpoints(
    begins: Callable[[], Follow | None],
) -> AbstractContextManager[None]:
    """They save nothing. So their results are followed, from the first run to the second."""

    def forward(original: Callable[..., object], ctx: Any, function: Any, *args: object) -> object:
        follow = begins() if any(ctx.needs_input_grad) else None
        return original(ctx, _followed(function, follow) if follow else function, *args)

    return _FORWARD.wrapped(forward)


def _followed(function: Callable[..., object], follow: Follow) -> Callable[..., object]:
    waiting: dict[int, Callable[[Tensor], object] | None] = {}

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def has_returned(result: object) -> object:
        for number, output in enumerate(result if isinstance(result, tuple | list) else [result]):
            if isinstance(output, Tensor) and number not in waiting:
                waiting[number] = follow(output)
            elif isinstance(output, Tensor) and output.requires_grad and (back := waiting[number]):
                back(output)
        return result

    return lambda *args: has_returned(function(*args))


def only_caches(context: object) -> bool:
    """Whether this is the forward context of a selective checkpoint."""
    return isinstance(context, _CACHING.cached)
