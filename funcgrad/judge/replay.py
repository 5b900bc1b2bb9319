"""Runs unmodified code entirely in a wider dtype.

Wide parameters are not enough: models cast to float32 in their losses and norms, make constants in
the default dtype, and capture narrow tensors. So every op's tensor and dtype arguments are widened.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from funcgrad.inputs.batch import tensors_in
from funcgrad.judge.draws import RANDOM_OPS, drawn, is_portable, with_draw
from funcgrad.judge.recording import Recorder, answering_finfo, true_finfo
from funcgrad.pytorch.graph import BACKWARDS
from funcgrad.pytorch.private import (
    TorchDispatchMode,
    op_name,
    see_through,
    storage_key,
    written_arguments,
)
from funcgrad.state.memory import widest

_aten = torch.ops.aten
_REAL = (torch.float16, torch.bfloat16, torch.float32)
_BACKWARDS = {function: see_through(function) for function in BACKWARDS}
_CONSTRUCTORS = {torch.tensor, torch.as_tensor, torch.asarray}


class Widening(TorchDispatchMode):
    """`narrowest` and `leaked` tell afterwards what the working run's precision was."""

    def __init__(self, dtype: torch.dtype, recorder: Recorder | None = None) -> None:
        super().__init__()
        self.dtype, self.recorder = dtype, recorder
        self._wider = {narrow: dtype for narrow in _REAL if narrow != dtype}
        if dtype == torch.float64:
            self._wider[torch.complex64] = torch.complex128
        self._shadows: dict[tuple[int, torch.dtype], tuple[Tensor, Tensor]] = {}
        self.narrowest = dtype
        self._drew = False
        self.read_epsilon = False
        self.leaked = False
        """Whether values that were rounded outside the replay entered it."""

    @property
    def guessed(self) -> bool:
        """Whether the run may have used other random numbers or epsilons than the working run."""
        return self._drew or (self.read_epsilon and self.narrowest.itemsize == 2)

    def wider(self, dtype: torch.dtype) -> torch.dtype:
        if dtype in self._wider and true_finfo(dtype).eps > true_finfo(self.narrowest).eps:
            self.narrowest = dtype
        return self._wider.get(dtype, dtype)

    def _host(self, device: torch.device) -> torch.device:
        return device if widest(device).itemsize >= self.dtype.itemsize else torch.device("cpu")

    def copy(self, tensor: Tensor) -> Tensor:
        """A wide copy, on the CPU if the tensor's device has no such dtype."""
        return tensor.to(self._host(tensor.device)).to(self.wider(tensor.dtype), copy=True)

    def _widen(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            if value.dtype not in self._wider:
                return value if value.is_cpu else value.to(self._host(value.device))
            self.leaked = True
            if value.layout == torch.strided:
                shadow = self._shadows.get((storage_key(value), value.dtype))
                if shadow is not None:
                    return shadow[1].as_strided(value.shape, value.stride(), value.storage_offset())
            return self.copy(value)
        if isinstance(value, torch.dtype):
            return self.wider(value)
        if isinstance(value, torch.device):
            return self._host(value)
        return type(value)(map(self._widen, value)) if type(value) in (list, tuple) else value

    def _shadow(self, tensor: Tensor) -> None:
        """Send writes to a captured narrow tensor to a wide copy, and its later reads too."""
        key = storage_key(tensor), tensor.dtype
        if key not in self._shadows:
            length = tensor.untyped_storage().nbytes() // tensor.element_size()
            self._shadows[key] = tensor, self.copy(tensor.as_strided((length,), (1,), 0))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is _aten.lift_fresh.default:
            return self._widen(args[0])
        reinterprets = func is _aten.view.dtype and args[0].dtype == self.dtype
        if reinterprets and args[1].itemsize < self.dtype.itemsize:
            raise RuntimeError(f"the code reads a float's bits as {args[1]}")
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        written = tensors_in(written_arguments(func, args, kwargs))
        narrow = [tensor for tensor in written if tensor.dtype in self._wider]
        for tensor in narrow:
            self._shadow(tensor)
        result = self._run(func, self._widen(args), {k: self._widen(v) for k, v in kwargs.items()})
        return narrow[0] if narrow and isinstance(result, Tensor) else result

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = op_name(func)
        # GradScaler's two kernels insist on float32 for the scale.
        if name == "_amp_update_scale_":
            return args[0]
        if name == "_amp_foreach_non_finite_check_and_unscale_":
            for grad in args[0]:
                args[1].add_(~grad.isfinite().all()).clamp_(max=1)
                grad.mul_(args[2])
            return None
        result = func(*args, **kwargs)
        if name not in RANDOM_OPS:
            return result
        if self.recorder is None:
            self._drew |= not is_portable(func, drawn(func, result))
        elif (draws := self.recorder.draws) and draws[0].shape == drawn(func, result).shape:
            return with_draw(func, args, result, draws.popleft())
        return result


class _Constants(TorchFunctionMode):
    """What is decided before dispatch: constructors' rounding, default epsilons, and autocast."""

    def __init__(self, widening: Widening, epsilon: float | None) -> None:
        super().__init__()
        self._widening, self._epsilon = widening, epsilon
        accelerator = torch.accelerator.current_accelerator()
        self._devices = ["cpu"] if accelerator is None else ["cpu", accelerator.type]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func in _BACKWARDS:
            with self:  # A checkpoint must recompute with the constants of its forward pass.
                return _BACKWARDS[func](*args, **kwargs)
        for device in self._devices:
            if torch.is_autocast_enabled(device):
                self._widening.wider(torch.get_autocast_dtype(device))
        if func in _CONSTRUCTORS and kwargs.get("dtype") is not None:
            kwargs["dtype"] = self._widening.wider(kwargs["dtype"])
        elif func is F.rms_norm and kwargs.get("eps") is None:
            kwargs["eps"] = self._epsilon
        return func(*args, **kwargs)


class _GuessedFormat:
    """float32's limits, for code that asks about a widened tensor's dtype."""

    def __init__(self, widening: Widening) -> None:
        self._widening = widening

    def __getattr__(self, name: str) -> Any:
        # The smallest and largest numbers serve as masks, where any huge value will do.
        self._widening.read_epsilon |= name not in ("min", "max")
        return getattr(true_finfo(torch.float32), name)


@contextmanager
def replaying(widening: Widening, working: torch.dtype) -> Iterator[None]:
    """The caller restores the default dtype. `working` is the parameters' own dtype."""
    narrow = working.to_real() != torch.float64

    def finfo(site: object, dtype: torch.dtype) -> Any:
        # An epsilon taken from the dtype is part of the mathematics, so it must not shrink.
        if widening.recorder is not None and site in widening.recorder.formats:
            return true_finfo(widening.recorder.formats[site])
        return _GuessedFormat(widening) if narrow and dtype == widening.dtype else true_finfo(dtype)

    torch.set_default_dtype(widening.dtype)
    constants = _Constants(widening, true_finfo(torch.float32).eps if narrow else None)
    with answering_finfo(finfo), constants, widening:
        yield
