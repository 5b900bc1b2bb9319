"""What a script does to older files, checkpoints and temporary files is undone."""

from __future__ import annotations

import os
import shutil
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from enum import IntEnum
from functools import cache
from pathlib import Path
from typing import Any

from funcgrad.auditing.folder import Start, process_name, receive, send

_CHECKPOINTS = {".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".distcp", ".pkl", ".npz", ".npy"}
_CACHES = {"__pycache__", ".cache", ".triton"}
_WRITES = os.O_WRONLY | os.O_RDWR


class Stage(IntEnum):
    """How far the script is. The further, the more of what it writes is a result of training."""

    SETUP = 0
    HAS_OPTIMIZER = 1
    HAS_STEPPED = 2
    PAST_THE_STEP = 3


class Journal:
    """Keeps what a path held before the script changed it. Appending to a log is left alone."""

    active: Journal | None = None

    def __init__(self, start: Start) -> None:
        self.stage = Stage.SETUP
        self.before_saving: Callable[[str], None] = lambda what: None
        """Called past the audited step, with what the script is about to do. It must not return."""
        self._start = start
        self._kept: set[Path] = set()
        self._inside = threading.local()

    def open(self) -> None:
        _listen()
        Journal.active = self

    def close(self) -> None:
        Journal.active = None

    def changing(self, name: Any, is_checkpoint: bool = False, through: bool = True) -> None:
        """The script is about to replace or remove a path: with `through`, a link's target."""
        path = self._users_path(name, through)
        if path is None:
            return
        is_checkpoint = is_checkpoint or path.suffix in _CHECKPOINTS
        exists = os.path.lexists(path) and path not in self._kept
        if self.stage is Stage.PAST_THE_STEP and (is_checkpoint or exists):
            self.before_saving(f"write {path.name}")
        is_older = exists and path.lstat().st_ctime < self._start.plan.stat().st_mtime
        # Before there is an optimizer, a new file of tensors is a data set's cache.
        keeps_checkpoint = is_checkpoint and (exists or self.stage is Stage.HAS_OPTIMIZER)
        if is_older or keeps_checkpoint or self.stage >= Stage.HAS_STEPPED:
            self._keep(path)

    def hear(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "open" and args[2] & _WRITES and not args[2] & os.O_APPEND:
            self.changing(args[0])
        elif event in ("subprocess.Popen", "os.system") and self.stage is Stage.PAST_THE_STEP:
            self.before_saving("start another program")  # Which may copy or upload a checkpoint.
        elif event in ("os.rename", "os.symlink", "os.link"):
            self.changing(args[1], through=False)
            if event == "os.rename":
                self.changing(args[0], through=False)
        elif event == "shutil.rmtree" or (event == "os.remove" and args[1] == -1):
            self.changing(args[0], through=False)
        elif event in ("tempfile.mkstemp", "tempfile.mkdtemp", "os.mkdir"):
            path = self._users_path(args[0])
            if path is not None and not path.exists():
                self._keep(path, only_if_empty=event == "os.mkdir")

    def _users_path(self, name: Any, through: bool = True) -> Path | None:
        if getattr(self._inside, "busy", False) or not isinstance(name, str | bytes | os.PathLike):
            return None
        given = Path(os.fsdecode(name))
        if through:
            path = Path(os.path.realpath(given))
        else:
            path = Path(os.path.realpath(given.parent), given.name)
        is_device = path.exists() and not (path.is_file() or path.is_dir())
        is_special = is_device or path.is_relative_to("/proc") or path.parent == Path("/dev/shm")
        is_ours = path.is_relative_to(self._start.path.parent)
        is_cache = any(part in _CACHES or part.startswith("torchinductor") for part in path.parts)
        return None if is_special or is_ours or is_cache or path.suffix == ".lock" else path

    def _keep(self, path: Path, only_if_empty: bool = False) -> None:
        if path in self._kept:
            return
        self._kept.add(path)
        name = f"{time.time_ns():020}-{process_name()}"
        self._inside.busy = True
        try:
            if path.is_dir() and not path.is_symlink():
                shutil.copytree(path, self._start.file("old", name), symlinks=True)
            elif os.path.lexists(path):
                shutil.copy2(path, self._start.file("old", name), follow_symlinks=False)
            send(self._start.file("changed", name), (str(path), only_if_empty))
        finally:
            self._inside.busy = False


def undo(start: Start, host: str) -> None:
    """Put back what the processes of one machine changed, the latest change first."""
    for entry in reversed(start.files("changed")):
        name = entry.name.removeprefix("changed.")
        if name.partition("-")[2].rpartition("-")[0] != host:
            continue
        text, only_if_empty = receive(entry)
        path, old = Path(text), start.file("old", name)
        if path.is_symlink() or (old.is_symlink() and path.is_file()):
            path.unlink()
        if only_if_empty:
            with suppress(OSError):
                path.rmdir()
        elif old.is_dir() and not old.is_symlink():
            shutil.copytree(old, path, symlinks=True, dirs_exist_ok=True)
        elif os.path.lexists(old):
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(old, path, follow_symlinks=False)
        elif path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
        entry.unlink()


@cache
def _listen() -> None:
    """Python cannot remove such a hook, so there is one for all journals."""

    def hear(event: str, args: tuple[Any, ...]) -> None:
        if Journal.active is not None:
            Journal.active.hear(event, args)

    sys.addaudithook(hear)
