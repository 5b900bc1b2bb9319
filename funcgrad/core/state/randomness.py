"""The state of every random generator that user code may draw from."""

from __future__ import annotations

import ctypes
import pickle
import random
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch


class RandomState:
    """PyTorch's, Python's and NumPy's global generators, and the given ones, as they are now."""

    def __init__(self, generators: Iterable[Any] = ()) -> None:
        accelerator = torch.accelerator.current_accelerator()
        devices = [] if accelerator is None else _started_devices(accelerator.type)
        own = [g for g in generators if not isinstance(g, random.SystemRandom)]
        self._generators = [torch.default_generator, random, np.random, *devices, *own]
        self._states = [get_state(generator) for generator in self._generators]

    def restore(self) -> None:
        for generator, state in zip(self._generators, self._states, strict=True):
            set_state(generator, state)

    def moved(self) -> bool:
        """Whether any generator has drawn a number since."""
        return any(map(self._has_moved, self._generators, self._states))

    def torch_generators(self) -> list[Any]:
        pairs = zip(self._generators, self._states, strict=True)
        return [generator for generator, state in pairs if isinstance(state, torch.Tensor)]

    def python_moved(self) -> bool:
        """Whether Python's `random` or NumPy drew a number."""
        return any(self._has_moved(generator, state) for generator, state in self._python_pairs())

    def _has_moved(self, generator: Any, state: Any) -> bool:
        return not same_state(get_state(generator), state)

    def python_fingerprint(self) -> bytes:
        return pickle.dumps([state for _, state in self._python_pairs()])

    def _python_pairs(self) -> list[tuple[Any, Any]]:
        pairs = zip(self._generators, self._states, strict=True)
        return [(g, state) for g, state in pairs if not isinstance(state, torch.Tensor)]


class _DeviceGenerator:
    def __init__(self, kind: str, index: int) -> None:
        self._device = torch.device(kind, index)
        self._module = torch.get_device_module(kind)

    def get_state(self) -> Any:
        return self._module.get_rng_state(self._device)

    def set_state(self, state: Any) -> None:
        self._module.set_rng_state(state, self._device)


def global_states(device: torch.device) -> list[Any]:
    """Of the global generators, in a form that another rank can take for its own device."""
    return [get_state(generator) for generator in _globals(device)]


def set_global_states(states: list[Any], device: torch.device) -> None:
    for generator, state in zip(_globals(device), states, strict=True):
        set_state(generator, state)


def _globals(device: torch.device) -> list[Any]:
    own = [] if device.type == "cpu" else [_DeviceGenerator(device.type, device.index or 0)]
    return [torch.default_generator, random, np.random, *own]


def _started_devices(kind: str) -> list[_DeviceGenerator]:
    module = torch.get_device_module(kind)
    # Asking for the state would start a device that the user has not used.
    if not getattr(module, "is_initialized", module.is_available)():
        return []
    return [_DeviceGenerator(kind, index) for index in range(module.device_count())]


def get_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif hasattr(generator, "setstate"):
        generator.setstate(state)
    elif isinstance(state, tuple):  # NumPy reads the key item by item, which is slow for an array.
        generator.set_state((state[0], state[1].tolist(), *state[2:]))
    else:
        generator.set_state(state)


def state_bytes(state: torch.Tensor) -> bytes:
    """A PyTorch generator's state, read without an op that a mode or a transform would see."""
    return ctypes.string_at(state.data_ptr(), state.numel())


def same_state(a: Any, b: Any) -> bool:
    if isinstance(a, torch.Tensor):
        return state_bytes(a) == state_bytes(b)
    if isinstance(a, dict):
        return all(same_state(a[key], b[key]) for key in a)
    if isinstance(a, tuple) and isinstance(a[0], str):  # NumPy's legacy state holds an array.
        return all(map(same_state, a, b))
    return bool(a.tobytes() == b.tobytes() if isinstance(a, np.ndarray) else a == b)
