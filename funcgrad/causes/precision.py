"""Swamping and underflow: two ways in which a working dtype loses a gradient."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeGuard
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from funcgrad.inputs.batch import map_leaves
from funcgrad.judge.draws import RANDOM_OPS
from funcgrad.judge.measure import Grads, combined, distance, ratio, unit_roundoff
from funcgrad.judge.reporting import digits
from funcgrad.judge.trial import Trial
from funcgrad.pytorch.private import TorchDispatchMode, op_name, unobserved
from funcgrad.pytorch.source import Locator
from funcgrad.report.data import Cause

_NARROW = (torch.float16, torch.bfloat16, torch.float32)
_RUNNING_SUMS = {
    "embedding_dense_backward",
    "cumsum",
    "index_add",
    "index_put",
    "_index_put_impl",
    "scatter_add",
}


def _in_float64(func: Any, args: Any, kwargs: Any) -> Any:
    def widen(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.to(torch.float64 if value.dtype in _NARROW else value.dtype, copy=True)
        return torch.float64 if isinstance(value, torch.dtype) and value in _NARROW else value

    return func(*map_leaves(widen, args), **map_leaves(widen, kwargs or {}))


def _is_narrow(value: Any) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.dtype in _NARROW and value.layout == torch.strided


class _Compensated(TorchDispatchMode):
    """Carries what each addition rounds away into the next addition to its result."""

    def __init__(self, locator: Locator) -> None:
        super().__init__()
        self._locator = locator
        self._sums: WeakKeyDictionary[Any, tuple[Tensor, Tensor, int]] = WeakKeyDictionary()
        self.longest = (0, "")

    def _carried(self, term: Tensor) -> tuple[Tensor, int]:
        rounded, wide, count = self._sums.get(term.untyped_storage(), (None, term, 1))
        if rounded is not None and torch.equal(rounded, term):  # Else something overwrote it.
            return wide, count
        return term.double(), 1

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, wide, count = op_name(func).rstrip("_"), None, 0
        with unobserved():
            if name == "add" and all(map(_is_narrow, args[:2])) and args[0].shape == args[1].shape:
                (a, in_a), (b, in_b) = map(self._carried, args[:2])
                wide, count = a + (kwargs or {}).get("alpha", 1) * b, max(in_a, in_b) + 1
            elif name in _RUNNING_SUMS and _is_narrow(args[0]):
                wide = _in_float64(func, args, kwargs)
        result = func(*args, **(kwargs or {}))
        self._locator.mark()
        if wide is not None:
            with unobserved():
                # An op that sums inside is as bad as the chain that would lose as much.
                lost = ratio(distance(result, wide), distance(wide)) / unit_roundoff(result.dtype)
                if (length := count or int(min(lost, 2.0**30) ** 2)) > self.longest[0]:
                    self.longest = length, self._locator.site(name)
                result.copy_(wide)
                self._sums[result.untyped_storage()] = result.clone(), wide, max(count, 1)
        return result


class _Flushes(TorchDispatchMode):
    """Repeats each op in float64, to see what falls below the smallest normal number."""

    def __init__(self, locator: Locator) -> None:
        super().__init__()
        self._locator = locator
        self.sites: dict[str, tuple[float, float, torch.dtype]] = {}
        """The relative error from underflow, the share of entries that became zero, the dtype."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, wide = op_name(func), None
        if not (func.is_view or name in RANDOM_OPS or "empty" in name):
            with unobserved(), suppress(RuntimeError):
                wide = _in_float64(func, args, kwargs)
        result = func(*args, **(kwargs or {}))
        self._locator.mark()
        narrow, wide = (r[0] if isinstance(r, tuple) else r for r in (result, wide))
        if _is_narrow(narrow) and isinstance(wide, Tensor) and wide.shape == narrow.shape:
            with unobserved():
                small = (wide != 0) & (wide.abs() < torch.finfo(narrow.dtype).tiny)
                error = ratio(distance(narrow[small], wide[small]), distance(wide))
                if error > 4 * unit_roundoff(narrow.dtype):
                    share = float((small & (narrow == 0)).sum() / wide.count_nonzero())
                    site = self._locator.site("a cast" if name == "_to_copy" else name)
                    if site not in self.sites or error > self.sites[site][0]:
                        self.sites[site] = error, share, narrow.dtype
        return result


def _run(trial: Trial, side: int, kind: Any) -> tuple[Grads, Any]:
    locator = Locator(trial.model)
    mode = kind(locator)

    @contextmanager
    def watch() -> Iterator[None]:
        with locator.following(), mode:
            yield

    return trial.run(side, None, watch).grads, mode


def swamping(trial: Trial, side: int, errors: dict[str, float]) -> list[Cause]:
    """`errors` are the absolute errors of the damaged parameters."""
    grads, mode = _run(trial, side, _Compensated)
    replay = trial.run(side, torch.float64).grads
    norm = combined(distance(replay[name]) for name in errors)
    before = ratio(combined(errors.values()), norm)
    after = ratio(combined(distance(grads[name], replay[name]) for name in errors), norm)
    if not after < before / 3:
        return []
    message = (
        f"in {trial.names[side]}, small terms vanish in a running sum. That costs "
        f"{digits(after) - digits(before):.1f} digits: the error is {before:.1e}, and {after:.1e} "
        "with a compensated sum."
    )
    remedy = "Keep the sum in a wider dtype; for micro-batches, use funcgrad.Accumulator."
    return [Cause("swamping", mode.longest[1], message, remedy)]


def underflow(trial: Trial, side: int, error: float, healthy: int | None) -> list[Cause]:
    """`error` is the route's relative error. What a `healthy` route suffers too is harmless."""
    sites = _run(trial, side, _Flushes)[1].sites
    harmless = {} if healthy is None or not sites else _run(trial, healthy, _Flushes)[1].sites
    for site, (lost, share, dtype) in sites.items():
        if lost > max(min(error, 1.0) / 8, 2 * harmless.get(site, (0.0,))[0]):
            message = (
                f"in {trial.names[side]}, values fall below the range of {dtype}: "
                f"{share:.0%} of an "
                f"op's entries become zero, and its result is {lost:.0%} wrong."
            )
            remedy = (
                "Apply the loss scale before this op, raise it, or keep the op in a wider dtype."
            )
            return [Cause("underflow", site, message, remedy)]
    return []
