"""The first thing that a process of the script does. It imports torch only when the script does."""

from __future__ import annotations

import atexit
import importlib.util
import os
import random
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from funcgrad.scripts.folder import VARIABLE, Start, process_name
from funcgrad.scripts.journal import Journal
from funcgrad.scripts.processes import sign_in


def start() -> None:
    if VARIABLE not in os.environ:
        return
    folder = Start(Path(os.environ[VARIABLE]))
    sign_in(folder)
    journal = Journal(folder)
    journal.open()
    random.seed(os.environ.get("RANK", "0"))

    def attach() -> None:
        from funcgrad.scripts.inside.probe import Probe

        folder.file("torch", process_name()).touch()
        probe = Probe(folder, journal)
        probe.attach()
        atexit.register(probe.script_ended)

    sys.meta_path.insert(0, _AfterImport("torch", attach))


class _AfterImport:
    """A finder that calls a function once a module has been imported."""

    def __init__(self, name: str, then: Callable[[], None]) -> None:
        self._name, self._then = name, then
        self._searching = False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        # Libraries look for torch without importing it, so being asked once does not finish this.
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_then(module: ModuleType) -> None:
            execute(module)
            sys.meta_path.remove(self)
            self._then()

        loader.exec_module = execute_then
        return spec
