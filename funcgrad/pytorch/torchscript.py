"""TorchScript, which PyTorch is removing piece by piece. What it has dropped, no model holds."""

from __future__ import annotations

from funcgrad.pytorch.registry import TorchName

_MODULE = TorchName("torch.jit.ScriptModule", needed_for="scripted modules", optional=True)


def is_scripted(module: object) -> bool:
    return _MODULE.exists and isinstance(module, _MODULE.value)
