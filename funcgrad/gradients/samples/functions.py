"""Takes over `autograd.Function`s and checkpoints, which no function mode sees."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils.checkpoint import CheckpointFunction

from funcgrad.gradients.engine import NeedsLoop, unsupported
from funcgrad.gradients.samples.mode import TappingMode
from funcgrad.gradients.samples.threads import redirect_thread_errors
from funcgrad.gradients.stateless_mode import refuse_leaks
from funcgrad.inputs.batch import tensors_in
from funcgrad.pytorch.private import (
    apply_at_this_level,
    function_modes,
    function_modes_off,
    is_hook_function,
    physical,
    redirect_checkpoints,
    redirect_functions,
    supports_vmap,
)

_lock = threading.Lock()
_passes = 0
_undo: list[Callable[[], None]] = []


@contextmanager
def taking_over() -> Iterator[None]:
    """The redirection holds for all threads, but acts only under a `TappingMode`."""
    global _passes
    with _lock:
        if not _passes:
            _undo.append(redirect_functions(_apply))
            _undo.append(redirect_checkpoints(_checkpoint))
            _undo.append(redirect_thread_errors())
        _passes += 1
    try:
        yield
    finally:
        with _lock:
            _passes -= 1
            while _undo and not _passes:
                _undo.pop()()


def _current_mode() -> TappingMode | None:
    return next((m for m in reversed(function_modes()) if isinstance(m, TappingMode)), None)


def _checkpoint(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    mode = _current_mode()
    return original(*args, **kwargs) if mode is None else mode.checkpoints.around(*args)


def _apply(original: Callable[..., Any], cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    mode = _current_mode()
    if mode is None:
        return original(cls, *args, **kwargs)
    if cls is CheckpointFunction:
        return mode.checkpoints.reentrant(*args)
    if is_hook_function(cls):
        raise unsupported("a full backward hook expects ordinary tensors", NeedsLoop)
    with function_modes_off():
        inputs = mode.swapped(args)
        if mode.transformed:  # Its forward would cut the graph by which a missed use shows.
            for tensor in tensors_in(inputs):
                refuse_leaks(physical(tensor)[0], mode.params)
    if cls in mode.apart:
        return mode.apart[cls](cls.apply, *inputs, **kwargs)
    with mode.only_through(inputs):
        if mode.transformed and mode.at_own_level() and not supports_vmap(cls):
            # Its forward and backward then run as they are written, each on one sample.
            return apply_at_this_level(cls, *inputs, **kwargs)
        return original(cls, *inputs, **kwargs)
