"""What a device does after the host has moved on, while the replay reads each result at once."""

from __future__ import annotations

from funcgrad.pytorch.dispatch import Op, Proceed


def blocking_copies_to_host(op: Op, proceed: Proceed) -> object:
    """A hook. A non-blocking copy to the host only holds its values after a synchronisation."""
    if "copy" in op.name and op.get("non_blocking") and _ends_on_host(op):
        return proceed(op.where(non_blocking=False))
    return proceed(op)


def _ends_on_host(op: Op) -> bool:
    device = op.get("device")
    if device is not None:
        return bool(device.type == "cpu")
    return any(tensor.is_cpu for tensor in op.written or op.tensors[:1])
