"""Puts modules, optimizers, random state and global switches back as they were."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch.nn.parallel import DistributedDataParallel

from funcgrad.state.interrupts import uninterrupted
from funcgrad.state.randomness import RandomState
from funcgrad.state.reach import Reach
from funcgrad.state.snapshot import Snapshot
from funcgrad.state.switches import Switches


class Saved:
    """The state at the start of a `preserved` block."""

    def __init__(self, found: Reach) -> None:
        self.found = found
        self.snapshot = Snapshot(found)
        self.random = RandomState(found.generators)

    def rewind(self) -> None:
        """Let the next run of user code start from the same attributes as the first."""
        self.snapshot.restore()
        self.bypass_ddp()

    def bypass_ddp(self) -> None:
        for module in self.found.modules:
            if isinstance(module, DistributedDataParallel):
                # Its reducer would wait for a backward pass, and for the other ranks.
                vars(module)["forward"] = module.module


@contextmanager
def preserved(found: Reach, communicates: bool = False) -> Iterator[Saved]:
    """Run user code with gradients on, then undo what it did to everything but tensors' values."""
    saved = Saved(found)
    switches = Switches()
    try:
        with torch.inference_mode(False), torch.enable_grad():
            if not communicates:
                saved.bypass_ddp()
            yield saved
    finally:
        with uninterrupted():
            saved.snapshot.restore()
            saved.random.restore()
            switches.restore()


@contextmanager
def eager() -> Iterator[None]:
    """Bypass `torch.compile`: tracing under a transform or a mode spoils its cache."""
    with ExitStack() as stack:
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield
