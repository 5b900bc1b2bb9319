"""How often a random bug is caught and located: `python -m benchmarks.mutations`."""

import argparse
import re
from collections import Counter

import torch
import transformers
from tabulate import tabulate
from tqdm import tqdm

import funcgrad
from benchmarks.mutants import MUTATIONS, NAMES, architecture, make_mutant

SMALLEST = 1e-5
OUTCOMES = ("right module", "no module", "wrong module", "missed")


def outcome_of(mutant):
    """By the first module that the first cause's place names."""
    model, batch, _ = architecture(mutant.name)
    report = funcgrad.compare(model, mutant.original, mutant.mutated, batch)
    if report.verdict != "mismatch":
        return "missed", report
    named = re.search(r"module '([^']*)'|in the model", "".join(c.where for c in report.causes[:1]))
    if named is None:
        return "no module", report
    return "right module" if (named[1] or "") == mutant.module else "wrong module", report


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mutations", type=int, default=1000)
    parser.add_argument("--first-seed", type=int, default=2_000_000)
    options = parser.parse_args()
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    counts = Counter()
    for seed in tqdm(
        range(options.first_seed, options.first_seed + options.mutations), disable=None
    ):
        mutant, size = make_mutant(seed)
        if size < SMALLEST:
            continue
        outcome, report = outcome_of(mutant)
        counts.update((group, outcome) for group in ("all", mutant.name, mutant.kind))
        if outcome != "right module":
            causes = [f"[{cause.code}] {cause.where}" for cause in report.causes]
            tqdm.write(f"{seed} {outcome}: {mutant}, size {size:.1e}: {report.verdict} {causes}")
    rows = [[g, *(counts[g, outcome] for outcome in OUTCOMES)] for g in ("all", *NAMES, *MUTATIONS)]
    print(tabulate(rows, [f"changes of {SMALLEST:g} or more", *OUTCOMES], "github"))


if __name__ == "__main__":
    main()
