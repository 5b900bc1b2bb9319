"""The `fp32_precision` switches, which decide whether products round to TF32 or bfloat16."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from funcgrad.pytorch.registry import TorchName

_FEATURE = "keeping the fp32_precision switches"
_GET = TorchName("torch._C._get_fp32_precision_getter", needed_for=_FEATURE)
_SET = TorchName("torch._C._set_fp32_precision_setter", needed_for=_FEATURE)


def float32_precisions() -> list[tuple[Callable[[], Any], Callable[[Any], object]]]:
    """A getter and a setter for each switch, the general ones first."""
    scopes = [("generic", "all")]
    scopes += [(b, op) for op in ("all", "matmul", "conv", "rnn") for b in ("cuda", "mkldnn")]
    return [(partial(_get, *scope), partial(_set, *scope)) for scope in scopes]


def _get(backend: str, op: str) -> Any:
    _SET.require()  # Before the user's code runs: afterwards it is too late to refuse.
    return _GET.cached(backend, op)


def _set(backend: str, op: str, value: Any) -> None:
    _SET.cached(backend, op, value)
