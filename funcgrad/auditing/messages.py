"""What the audit tells a start of the script, and what each rank answers. All of it is pickled."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from funcgrad.auditing.inputs import Inputs
from funcgrad.runs.finding import Finding
from funcgrad.runs.request import Request
from funcgrad.runs.run import Run
from funcgrad.runs.shards import Part


class Slot(NamedTuple):
    """A batch by its place: the how-manyth pass over a DataLoader, and its number in that pass."""

    loop: int
    number: int


class Sample(NamedTuple):
    key: str
    """Of its bytes in the store."""
    size: int
    """Roughly how much it holds, such as its tokens."""
    form: str
    """Its keys and dtypes."""


class Batch(NamedTuple):
    slot: Slot
    stream: tuple[int, int]
    """Samples only change places within a stream: one data set, before one optimizer's step."""
    samples: tuple[Sample, ...]
    ready_made: bool
    """Whether the data set gave the batch in one piece, which then counts as one sample."""


class Piece(NamedTuple):
    """One rank's part of a weight."""

    part: Part
    dtype: str
    key: str


Feed = Mapping[Slot, tuple[Sample, ...]]
Weights = Mapping[str, Sequence[Piece]]


@dataclass(frozen=True)
class Plan:
    step: int
    request: Request
    is_first_run: bool = False
    """Whether to find the step's batches, keep its weights, and look for faults."""
    skips: int = 0
    """How many attempts at the step a GradScaler turned down when the script was scouted."""
    feeds: Sequence[Feed] = ()
    """For each rank, the samples to put in the step's batches."""
    weights: Sequence[Weights] = ()
    """The weights to start the step from: for each rank, or one set for all."""


@dataclass(frozen=True)
class Loaded:
    """What became of the plan's weights."""

    changed: bool = False
    rounded: bool = False
    unmatched: tuple[str, ...] = ()
    """The trained parameters that the plan has no weights for."""


@dataclass(frozen=True)
class Survey:
    """What scouting found on one rank."""

    batches: tuple[Batch, ...] = ()
    obstacle: str = ""
    """Why the samples cannot be moved, as a key of the audit's sentences."""
    weights: Mapping[str, Piece] = field(default_factory=dict)
    skips: int = 0
    stored_in: tuple[str, ...] = ()
    computed_in: tuple[str, ...] = ()
    scale: float | None = None
    communicates: bool = False
    drops: bool = False
    draws: bool = False
    """Whether it draws noise other than dropout's."""
    calmed: bool = False
    """Whether such draws, and shuffles, were replaced by constants."""
    reenters: bool = False
    """Whether a backward pass starts another, as a reentrant checkpoint does."""
    replicates: bool = False
    """Whether a DistributedDataParallel holds the model on all ranks."""
    faults: tuple[Finding, ...] = ()


@dataclass(frozen=True)
class Record:
    """One rank's step."""

    run: Run
    keys: Mapping[str, str]
    """For each parameter, the name under which another script's wrappers would not change it."""
    passes: int
    inputs: Inputs
    python_draws: bool
    loaded: Loaded
    survey: Survey | None


@dataclass(frozen=True)
class AfterStep:
    """What one rank saw after the step."""

    faults: tuple[Finding, ...] = ()
    cut_short: str = ""
    """Why it could not see whether the gradients are cleared, as a clause."""
