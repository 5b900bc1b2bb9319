"""The observations that most causes start from."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import torch

from funcgrad.replay.observers.backward_log import BackwardLog, Backwards, Pass, visible_backward
from funcgrad.replay.observers.module_log import Modules, module_log
from funcgrad.replay.observers.op_log import Ops, op_log
from funcgrad.replay.observers.replicas import Replicas
from funcgrad.replay.scene import Scene
from funcgrad.runs.measure import Sketches
from funcgrad.state.randomness import RandomState


@dataclass
class Trace:
    backward: Backwards
    modules: Modules
    ops: Ops
    python_random: bytes = b""

    @property
    def passes(self) -> list[Pass]:
        return self.backward.passes if self.backward.complete else []

    @cached_property
    def delivered(self) -> Sketches | None:
        """What `.grad` would be had nothing but backward written to it."""
        arrived = [p for p in self.passes if p.arrived]
        return mix(arrived, [1.0] * len(arrived)) if arrived else None


UNOBSERVED = Trace(Backwards(opaque=True), Modules(), Ops())
"""The trace of a source that cannot be watched, such as a file."""


def mix(parts: Sequence[Pass], weights: Iterable[float]) -> Sketches:
    vector = torch.tensor(list(weights), dtype=torch.float64, device="cpu")
    return {
        name: vector @ torch.stack([p.delivered[name] for p in parts])
        for name in parts[0].delivered
    }


@contextmanager
def trace(scene: Scene, by_term: bool = False) -> Iterator[Trace]:
    replicas = Replicas(scene.model, scene.params)
    backward = BackwardLog(scene, replicas, by_term)
    with replicas.watching(), module_log(scene) as modules, backward, visible_backward():
        observed = Trace(backward.log, modules, op_log(scene))
        yield observed
    observed.python_random = RandomState().python_fingerprint()
