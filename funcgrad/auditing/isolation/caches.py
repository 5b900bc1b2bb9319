"""The folders that are costly to fill. What one run adds to them, the next one finds."""

from __future__ import annotations

import getpass
import os
import re
import tempfile
from collections import deque
from contextlib import suppress

_MOST_ENTRIES = 2000
_MOST_LINKS = 10_000
_OPTIONAL = ("HF_HUB_CACHE", "HF_DATASETS_CACHE", "HF_MODULES_CACHE", "HF_XET_CACHE")


def general_cache() -> str:
    """Anything may be kept here, a run's checkpoints too."""
    return os.path.realpath(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))


def inductors_name() -> str:
    """Of its folder in TMPDIR. It keeps headers there even if its cache is elsewhere."""
    try:
        user = re.sub(r'[\\/:*?"<>|]', "_", getpass.getuser())
    except (KeyError, OSError):
        user = f"uid_{os.getuid()}"
    return f"torchinductor_{user}"


def library_caches() -> dict[str, str]:
    """The folders of PyTorch, its compilers and Hugging Face, by the variable that moves each."""
    defaults = {
        "HF_HOME": f"{general_cache()}/huggingface",
        "TORCH_HOME": f"{general_cache()}/torch",
        "TORCH_EXTENSIONS_DIR": f"{general_cache()}/torch_extensions",
        "TORCHINDUCTOR_CACHE_DIR": f"{tempfile.gettempdir()}/{inductors_name()}",
        "TRITON_CACHE_DIR": "~/.triton/cache",
        "CUDA_CACHE_PATH": "~/.nv/ComputeCache",
        **dict.fromkeys(_OPTIONAL, ""),
    }
    paths = {name: os.environ.get(name) or default for name, default in defaults.items()}
    real = {name: os.path.realpath(os.path.expanduser(p)) for name, p in paths.items() if p}
    # One that holds the working folder holds the script's results too.
    here = os.getcwd()
    return {name: path for name, path in real.items() if os.path.commonpath([path, here]) != path}


def link_entries(real: str, mirror: str, deep: bool) -> None:
    """Fill `mirror` with links to what `real` holds, so that native code can add to it."""
    os.makedirs(mirror, exist_ok=True)
    folders, links = deque([(real, mirror)]), 0
    while folders:
        source, target = folders.popleft()
        with suppress(OSError):
            entries = [entry for entry in os.scandir(source) if not entry.name.endswith("lock")]
            links += len(entries)
            if source != real and (len(entries) > _MOST_ENTRIES or links > _MOST_LINKS):
                os.symlink(source, target)
                continue
            os.makedirs(target, exist_ok=True)
            for entry in entries if deep else entries[:_MOST_ENTRIES]:
                if deep and entry.is_dir(follow_symlinks=False):
                    folders.append((entry.path, f"{target}/{entry.name}"))
                else:
                    os.symlink(entry.path, f"{target}/{entry.name}")
