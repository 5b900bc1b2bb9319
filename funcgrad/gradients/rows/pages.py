"""New memory for rows, in the kind of pages that is quicker to get.

Huge pages need 512 times fewer faults. But a virtual machine may hand free ones back to its host
within seconds, and getting those again is slower than getting ordinary pages. So there, rows get
huge pages only when other rows have just been freed, as they have in a training loop.
"""

from __future__ import annotations

import math
import time
import weakref
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from funcgrad.state.memory import allocate

_LARGE = 2**22
_KEPT_SECONDS = 2.0  # Linux reports free pages to the host after this delay.
_freed_bytes, _freed_at = 0, -math.inf


@cache
def _host_takes_free_pages() -> bool:
    order = Path("/sys/module/page_reporting/parameters/page_reporting_order")
    return order.exists() and 0 <= int(order.read_text()) <= 10


def _just_freed() -> int:
    return _freed_bytes if time.monotonic() - _freed_at < _KEPT_SECONDS else 0


def _note_freed(size: int) -> None:
    global _freed_bytes, _freed_at
    _freed_bytes, _freed_at = _just_freed() + size, time.monotonic()


def uninitialised(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    global _freed_bytes
    size = math.prod(shape) * dtype.itemsize
    if size < _LARGE or device.type != "cpu" or not _host_takes_free_pages():
        return allocate(shape, dtype, device)
    if 2 * _just_freed() >= size:
        _freed_bytes = max(0, _freed_bytes - size)
        block = allocate(shape, dtype, device)
    else:
        block = torch.empty(tuple(shape), dtype=dtype, device=device)
    weakref.finalize(block.untyped_storage(), _note_freed, size)
    return block
