"""Judges each case's report, and makes the tables that `python -m field` prints.

An audit counts as passed only for the checks that ran, so a skipped check stays in its table.
"""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from tabulate import tabulate

import funcgrad
from field.settled import SETTLED
from field.whole_trainers import PLANTED

_EXPECTED = ("no fault found", "confirmed", "false alarm", "caught")
_UNEXPECTED = ("missed", "not settled", "crashed")
_STATUSES = ("passed", "warning", "failed", "skipped")


class Result(NamedTuple):
    name: str
    outcome: str
    checks: Mapping[str, str]
    """The status of each check of an audit. A comparison has none."""

    @property
    def group(self) -> str:
        return self.name.partition(":")[0]

    @property
    def expected(self) -> bool:
        return self.outcome in _EXPECTED


def judged(name: str, report: funcgrad.Report) -> Result:
    checks = {check: found.status for check, found in report.checks.items()}
    causes = " ".join(dict.fromkeys(cause.code for cause in report.causes))
    if name in PLANTED:
        outcome = "caught" if checks.get(PLANTED[name].check) == "failed" else "missed"
    elif name in SETTLED:
        outcome = SETTLED[name].outcome if causes == SETTLED[name].causes else "not settled"
    else:
        outcome = "no fault found" if report else "not settled"
    return Result(name, outcome, checks)


def checks_table(results: list[Result]) -> str:
    """A row for each whole trainer, and one for the other audits of a group that came out alike."""
    counts: Counter[tuple[str, ...]] = Counter()
    for result in results:
        if not result.checks:
            continue
        label = result.name if result.group == "whole trainer" else result.group
        if result.name in PLANTED:
            label = f"{result.name}, {PLANTED[result.name].description}"
        cells = [
            ", ".join(check for check, found in result.checks.items() if found == status)
            for status in _STATUSES
        ]
        counts[(label, *cells)] += 1
    rows = [[label, count, *cells] for (label, *cells), count in counts.items()]
    return tabulate(rows, ["audits", "cases", *_STATUSES], "github")


def outcomes_table(results: list[Result]) -> str:
    outcomes = _EXPECTED + _UNEXPECTED
    counts = Counter((result.group, result.outcome) for result in results)
    groups = dict.fromkeys(result.group for result in results)
    rows = [[group, *(counts[group, outcome] for outcome in outcomes)] for group in groups]
    return tabulate(rows, ["cases", *outcomes], "github")
