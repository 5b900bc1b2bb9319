"""The first thing that a process of the script does. It imports torch only when the script does."""

from __future__ import annotations

import atexit
import importlib.util
import os
import random
import sys
from collections.abc import Callable, Sequence
from functools import partial
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

import funcgrad
from funcgrad.auditing.folder import VARIABLE, Start, process_name
from funcgrad.auditing.isolation.changes import noting_training
from funcgrad.auditing.isolation.diversion import LIBRARIES
from funcgrad.auditing.isolation.joining import for_life, join
from funcgrad.auditing.processes import sign_in

_RANKS = (
    "RANK",
    "OMPI_COMM_WORLD_RANK",
    "PMIX_RANK",
    "PMI_RANK",
    "MV2_COMM_WORLD_RANK",
    "SLURM_PROCID",
)
"""As torchrun, mpirun and srun name it. The innermost launcher comes first."""


def start() -> None:
    if VARIABLE not in os.environ:
        return
    folder = Start(Path(os.environ[VARIABLE]))
    sign_in(folder)
    private, diversion = join(folder)
    random.seed(_seeds().getrandbits(32))

    def attach() -> None:
        from funcgrad.auditing.inside.probe import Probe

        folder.file("torch", process_name()).touch()
        sys.modules["torch"].manual_seed(_seeds().getrandbits(32))
        for_life.enter_context(noting_training(private))
        probe = Probe(folder)
        probe.attach()
        atexit.register(probe.script_ended)

    def after_torch(name: str) -> Any:
        # A script may use funcgrad too, whose modules must not be half imported in `attach`.
        if name in funcgrad.__all__:
            importlib.import_module("torch")
        return look_up(name)

    look_up = funcgrad.__getattr__
    vars(funcgrad)["__getattr__"] = after_torch
    sys.meta_path[:0] = _AfterImport("torch", attach), _AfterImport("numpy.random", _seed_numpy)
    if diversion is not None:
        sys.meta_path[:0] = [
            _AfterImport(name, partial(diversion.cover, name)) for name in LIBRARIES
        ]


def _seeds() -> random.Random:
    """For a script that sets no seed: the same in each start, and still others on each rank."""
    processes = sys.modules.get("multiprocessing.process")
    name = "MainProcess" if processes is None else processes.current_process().name
    rank = next((os.environ[variable] for variable in _RANKS if variable in os.environ), None)
    local_rank = os.environ.get("LOCAL_RANK") if "RANK" not in os.environ else None
    return random.Random(" ".join(filter(None, [str(rank), local_rank, name])))


def _seed_numpy() -> None:
    seeds, module = _seeds(), sys.modules["numpy.random"]
    module.seed(seeds.getrandbits(32))
    module.bit_generator.randbits = seeds.getrandbits  # What default_rng() draws its seed from.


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
