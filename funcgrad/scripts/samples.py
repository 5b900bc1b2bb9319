"""Samples as bytes that depend on their values alone, so that equal samples have equal digests."""

from __future__ import annotations

import io
import pickle
from typing import Any

import torch
from torch import Tensor

from funcgrad.scripts.folder import PROTOCOL


def pack(sample: Any) -> bytes:
    """Raises whatever pickling raises."""
    file = io.BytesIO()
    packer = _Packer(file, PROTOCOL)
    packer.fast = True  # Otherwise the bytes depend on which equal objects are the same object.
    packer.dump(sample)
    return file.getvalue()


def unpack(data: bytes) -> Any:
    return pickle.loads(data)


def raw_bytes(tensor: Tensor) -> memoryview:
    flat = tensor.detach().cpu().resolve_conj().contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().data


class _Packer(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # PyTorch would write a row of a data set with the storage of all its rows.
        if isinstance(value, Tensor) and value.requires_grad:
            raise pickle.PicklingError("a sample requires a gradient")
        if type(value) is not Tensor or value.layout is not torch.strided:
            return NotImplemented
        data = bytes(raw_bytes(value))
        return _tensor, (data, value.dtype, tuple(value.shape), value.device.type)


def _tensor(data: bytes, dtype: torch.dtype, shape: tuple[int, ...], device: str) -> Tensor:
    if not data:
        return torch.empty(shape, dtype=dtype, device=device)
    return torch.frombuffer(bytearray(data), dtype=dtype).reshape(shape).to(device, copy=True)
