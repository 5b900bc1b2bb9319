"""The first thing that a process of the script does. It imports torch only when the script does."""

from __future__ import annotations

import atexit
import os
import random
import sys
from functools import partial
from pathlib import Path

from funcgrad.auditing.folder import VARIABLE, RunFolder, process_name
from funcgrad.auditing.inside.imports import AfterImport, after_torch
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
    folder = RunFolder(Path(os.environ[VARIABLE]))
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
        atexit.register(lambda: probe.script_ended(getattr(sys, "last_value", None)))

    after_torch(attach)
    sys.meta_path.insert(0, AfterImport("numpy.random", _seed_numpy))
    if diversion is not None:
        sys.meta_path[:0] = [
            AfterImport(name, partial(diversion.cover, name)) for name in LIBRARIES
        ]


def _seeds() -> random.Random:
    """For a script that sets no seed: the same in each run, and still others on each rank."""
    processes = sys.modules.get("multiprocessing.process")
    name = "MainProcess" if processes is None else processes.current_process().name
    rank = next((os.environ[variable] for variable in _RANKS if variable in os.environ), None)
    local_rank = os.environ.get("LOCAL_RANK") if "RANK" not in os.environ else None
    return random.Random(" ".join(filter(None, [str(rank), local_rank, name])))


def _seed_numpy() -> None:
    seeds, module = _seeds(), sys.modules["numpy.random"]
    module.seed(seeds.getrandbits(32))
    module.bit_generator.randbits = seeds.getrandbits  # What default_rng() draws its seed from.
