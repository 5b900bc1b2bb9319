"""FSDP frees a gathered parameter by resizing its storage, which no dispatch mode sees."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import torch

from funcgrad.pytorch.registry import patched
from funcgrad.replay.shadows import Shadows


def freeing_shadows(shadows: Shadows) -> AbstractContextManager[None]:
    """Without this, a rank would end up with the float64 form of the whole model."""
    original = torch.UntypedStorage.resize_

    def resize_(storage: torch.UntypedStorage, size: int) -> Any:
        if not size or not storage.nbytes():
            shadows.forget(storage)
        return original(storage, size)

    return patched(torch.UntypedStorage, "resize_", resize_)
