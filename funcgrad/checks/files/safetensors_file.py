"""Safetensors files, and the metadata that `save_gradients` puts in them."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from funcgrad.checks.files.limits import BadFile, require_loadable
from funcgrad.summation.formats import as_real

FORMAT_VERSION = 1
_KEY = "funcgrad"


@dataclass(frozen=True)
class Provenance:
    """What the judge knows about a run that it made itself, and the numbers alone do not show."""

    pair: str
    """The same in a file and in its replay."""
    is_replay: bool
    unit_roundoff: float
    leaked: bool
    noise: dict[str, float]
    """How far nudging the inputs moves each gradient of the replay."""


def write_safetensors(
    path: Path, grads: Mapping[str, Tensor | None], provenance: Provenance
) -> None:
    present = {name: grad for name, grad in grads.items() if grad is not None}
    header = {
        "version": FORMAT_VERSION,
        "names": list(grads),
        "none": [name for name in grads if name not in present],
        "complex": [name for name, grad in present.items() if grad.is_complex()],
        **asdict(provenance),
    }
    tensors = {name: as_real(grad).cpu().contiguous() for name, grad in present.items()}
    save_file(tensors, path, {_KEY: json.dumps(header, allow_nan=False)})


def read_safetensors(
    path: Path, stream: IO[bytes], size: int
) -> tuple[dict[str, Tensor | None], Provenance | None]:
    length = int.from_bytes(stream.read(8), "little")
    require_loadable(8 + length, size)
    entries = json.loads(stream.read(length))
    metadata = entries.pop("__metadata__", None) or {}
    declared = max((entry["data_offsets"][1] for entry in entries.values()), default=0)
    require_loadable(declared, size - 8 - length)
    with safe_open(path, framework="pt") as file:
        tensors = {name: file.get_tensor(name) for name in entries}
    if _KEY not in metadata:
        return tensors, None
    header = json.loads(metadata[_KEY])
    if header["version"] != FORMAT_VERSION:
        raise BadFile(
            f"has format version {header['version']!r}, but this funcgrad reads version "
            f"{FORMAT_VERSION}. Use the funcgrad that saved it."
        )
    for name in header["complex"]:
        tensors[name] = torch.complex(*tensors[name].unbind(-1))
    tensors |= dict.fromkeys(header["none"])
    provenance = Provenance(
        str(header["pair"]),
        bool(header["is_replay"]),
        float(header["unit_roundoff"]),
        bool(header["leaked"]),
        {name: float(moved) for name, moved in header["noise"].items()},
    )
    noise = provenance.noise.values()
    if not 0 < provenance.unit_roundoff < 1 or not all(0 <= moved < math.inf for moved in noise):
        raise ValueError("its metadata holds impossible figures")
    return {name: tensors[name] for name in header["names"]}, provenance
