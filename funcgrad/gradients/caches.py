"""Empties the `functools` caches in which the loss has left tensors of a vectorized pass.

Such a tensor has lost its graph once the pass ends. The next pass, and the user's own, would take
it for a constant. No attribute leads into these caches, so they cannot be restored as other state
is. Instead the engines mark their stand-ins, and the heap is searched only if one stays alive.
"""

from __future__ import annotations

import functools
import gc
from collections.abc import Iterable
from weakref import WeakSet

from torch import Tensor, nn

from funcgrad.inputs.losses import LossError
from funcgrad.pytorch.transforms import is_transformed
from funcgrad.state.preserve import Saved

_CACHED_FUNCTION = type(functools.cache(print))
_DEPTH = 4  # From a cache to its entries, and into the tuples and dicts that a function returned.
_MARK = "_funcgrad_pass"


class _Pass:
    """Lives as long as any graph of one pass does."""


_alive: WeakSet[_Pass] = WeakSet()
_searched_in_vain: WeakSet[nn.Module] = WeakSet()
"""Models whose loss keeps tensors elsewhere, as a log does. They are not searched for again."""


def mark(leaves: Iterable[Tensor]) -> None:
    """Note the leaves of a pass's graph."""
    this_pass = _Pass()
    _alive.add(this_pass)
    for leaf in leaves:
        vars(leaf)[_MARK] = this_pass


def is_marked(leaf: Tensor) -> bool:
    return _MARK in vars(leaf)


def rewind(saved: Saved) -> None:
    """Let the next run of the loss start from the same state as the first, caches included."""
    saved.rewind()
    if _alive and saved.found.modules[0] not in _searched_in_vain:
        _empty_caches()


def clean_up(model: nn.Module, succeeded: bool) -> None:
    """Call it last. After an error the traceback keeps the pass alive, which says nothing."""
    if _alive and model not in _searched_in_vain and not _empty_caches() and succeeded:
        _searched_in_vain.add(model)
    _alive.clear()


def _empty_caches() -> bool:
    caches = [item for item in gc.get_objects() if type(item) is _CACHED_FUNCTION]
    spoiled = [cache for cache in caches if _holds_transformed(cache)]
    for cache in spoiled:
        cache.cache_clear()
    return bool(spoiled)


def _holds_transformed(cache: object) -> bool:
    items = gc.get_referents(cache)
    for _ in range(_DEPTH):
        if any(issubclass(type(item), Tensor) and is_transformed(item) for item in items):
            return True
        containers = [item for item in items if issubclass(type(item), (tuple, list, dict))]
        items = gc.get_referents(*containers)
    return False


def kept_tensor() -> LossError:
    return LossError(
        "loss_fn uses a tensor that an earlier run computed from the parameters and kept, as a "
        "cache does. Its gradient is lost. Clear that cache, and compute the tensor in every call."
    )
