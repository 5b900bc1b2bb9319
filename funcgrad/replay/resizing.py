"""FSDP frees a gathered parameter by resizing its storage, which no dispatch mode sees."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager

import torch

from funcgrad.pytorch.tensors import storage_resizes
from funcgrad.replay.shadows import Shadows


def freeing_shadows(shadows: Shadows) -> AbstractContextManager[None]:
    """Without this, a rank would end up with the float64 form of the whole model."""

    def resize_(
        original: Callable[..., object], storage: torch.UntypedStorage, size: int
    ) -> object:
        if not size or not storage.nbytes():
            shadows.forget(storage)
        return original(storage, size)

    return storage_resizes(resize_)
