"""The step of one start, with all its ranks."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from funcgrad.auditing import regroup
from funcgrad.auditing.inputs import Inputs, together
from funcgrad.auditing.messages import AfterStep, Piece, Record, Survey, Weights
from funcgrad.auditing.traces import joined
from funcgrad.report.tables import listing
from funcgrad.runs.finding import Finding
from funcgrad.runs.measure import distance
from funcgrad.runs.ratio import ratio
from funcgrad.runs.run import Run
from funcgrad.runs.shards import added_up, disagreement

_NEGLIGIBLE = 1e-3
"""Of the largest gradient: a smaller one may be zero on paper, and hold only noise."""


@dataclass(frozen=True)
class Step:
    records: Sequence[Record]
    after_steps: Sequence[AfterStep]
    surveys: Sequence[Survey]
    """From the start that scouted the script."""

    @cached_property
    def run(self) -> Run:
        run = added_up(self._ranks)
        if self.tracer not in run.observed:
            return run
        traces = [record.run.observed[self.tracer] for record in self.data_ranks]
        trace = joined(traces, list(run.grads), self.is_sharded)
        return replace(run, observed={"trace": trace, "terms": trace})

    @property
    def is_sharded(self) -> bool:
        return any(own.parts for own in self._ranks)

    @property
    def tracer(self) -> str:
        """The observer for causes. Splitting a loss into terms takes more passes over its graph."""
        return "trace" if self.is_sharded or any(s.reenters for s in self.surveys) else "terms"

    @cached_property
    def data_ranks(self) -> list[Record]:
        """One of each group of ranks that were given the same samples."""
        found: list[Record] = []
        for record in self.records:
            if all(record.inputs != other.inputs for other in found):
                found.append(record)
        return found

    @property
    def inputs(self) -> Inputs:
        return together(record.inputs for record in self.data_ranks)

    @property
    def keys(self) -> dict[str, str]:
        return {name: key for record in self.records for name, key in record.keys.items()}

    @cached_property
    def obstacle(self) -> str:
        """Why the step's samples cannot be moved, if they cannot."""
        batches_by_rank = [survey.batches for survey in self.surveys]
        obstacles = [survey.obstacle for survey in self.surveys]
        if not any(batches_by_rank):
            return "untraced" if "untraced" in obstacles else "no loader"
        if "random collator" in obstacles:
            return "random collator"
        if regroup.overlap(batches_by_rank):
            return "overlap"
        return "partly used" if self.inputs.lack(len(regroup.samples_of(batches_by_rank))) else ""

    @property
    def batches_by_rank(self) -> regroup.BatchesByRank:
        return [() if self.obstacle else survey.batches for survey in self.surveys]

    @property
    def weights(self) -> list[Weights]:
        """For the same ranks again."""
        return [{key: [piece] for key, piece in s.weights.items()} for s in self.surveys]

    @property
    def whole_weights(self) -> list[Weights]:
        """For any number of ranks, however they shard."""
        pieces: dict[str, dict[object, Piece]] = {}
        for survey in self.surveys:
            for key, piece in survey.weights.items():
                pieces.setdefault(key, {}).setdefault(piece.part, piece)
        return [{key: list(parts.values()) for key, parts in pieces.items()}]

    @property
    def faults(self) -> list[Finding]:
        seen = [f for survey in self.surveys for f in survey.faults]
        seen += [f for after_step in self.after_steps for f in after_step.faults]
        return list({(f.code, f.claims): f for f in reversed(seen)}.values())[::-1]

    def unsynced(self, tolerance: float) -> list[Finding]:
        norms = {name: distance(grad) for name, grad in self.run.grads.items()}
        floor = _NEGLIGIBLE * max(norms.values())
        gaps = {k: ratio(disagreement(self._ranks, k), max(n, floor)) for k, n in norms.items()}
        names = [name for name, gap in gaps.items() if tolerance < gap < math.inf]
        if not names:
            names = self.copies_differ
            return [Finding("unsynced", listing(names), ("copies differ",))] if names else []
        facts = {"names": names, "gap": max(gaps[name] for name in names)}
        return [Finding("unsynced", listing(names), ("unsynced",), facts)]

    @cached_property
    def split_by_hand(self) -> list[str]:
        """The plain parameters of which the ranks hold different values, and that are not copies.

        Ranks that never communicate hold copies, whatever their values.
        """
        if not any(survey.communicates for survey in self.surveys) or self.copies_differ:
            return []
        if any(survey.replicates for survey in self.surveys):
            return []
        split = self._unequal
        # The bias of a split layer starts as zeros on every rank.
        layers = {name.rpartition(".")[0] for name in split}
        biases = [
            name
            for name, pieces in self._pieces.items()
            if name.rpartition(".")[0] in layers and len(pieces[0].part.whole) == 1
        ]
        return list(dict.fromkeys([*split, *biases]))

    @cached_property
    def copies_differ(self) -> list[str]:
        """The parameters whose gradients the ranks average, although their weights differ."""
        runs = [record.run for record in self.records]
        return [
            name
            for name in self._unequal
            if name in runs[0].grads
            and disagreement(runs, name) < _NEGLIGIBLE * distance(runs[0].grads[name])
        ]

    @cached_property
    def _pieces(self) -> dict[str, list[Piece]]:
        pieces: dict[str, list[Piece]] = {}
        for record, survey in zip(self.records, self.surveys, strict=True):
            for name, key in record.keys.items():
                if key in survey.weights:
                    pieces.setdefault(name, []).append(survey.weights[key])
        return pieces

    @cached_property
    def _unequal(self) -> list[str]:
        """The parameters of which two ranks hold the same part, with other values."""
        return [k for k, own in self._pieces.items() if len(set(own)) > len({p.part for p in own})]

    @cached_property
    def _ranks(self) -> list[Run]:
        runs = []
        for rank, record in enumerate(self.records):
            own: Mapping[str, object] = dict.fromkeys(self.split_by_hand, rank)
            runs.append(replace(record.run, parts={**record.run.parts, **own}))
        return runs
