"""Scores funcgrad and three tolerance checks on seeded pairs: `python -m benchmarks.verdicts`."""

import argparse
import copy
import logging
from collections import Counter, defaultdict

import torch
import torch._dynamo.utils
from tabulate import tabulate
from tqdm import tqdm

import funcgrad
from benchmarks.pairs import BUGS, PRECISIONS, SETTINGS, SIZES, from_files, make_pair, with_error


def gradients(model, route, batch):
    model = copy.deepcopy(model)
    route(model, batch)
    return [p.grad for p in model.parameters()]


def assert_close(a, b):
    try:
        torch.testing.assert_close(a, b)
    except AssertionError:
        return False
    return True


def alarms(pair, report):
    """Which checkers call the two routes different. Each runs with its default tolerances."""
    a, b = (gradients(pair.model, route, pair.batch) for route in (pair.route_a, pair.route_b))
    wide = tuple(t.double() if t.is_floating_point() else t for t in pair.batch)
    try:
        exact = gradients(copy.deepcopy(pair.model).double(), pair.route_a, wide)
    except RuntimeError:  # The route holds a teacher in the working dtype.
        exact = None
    return {
        "funcgrad": report.verdict == "mismatch" if pair.bug else not report.ok,
        "torch.allclose": not all(map(torch.allclose, a, b)),
        "torch.testing.assert_close": not assert_close(a, b),
        "torch._dynamo.utils.same": not torch._dynamo.utils.same(a, b),
        "same, with fp64_ref": not torch._dynamo.utils.same(a, b, exact),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=1200)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    logging.getLogger("torch._dynamo.utils").setLevel(logging.CRITICAL)
    torch.set_num_threads(1)
    raised, totals, verdicts, causes = (Counter() for _ in range(4))
    disagreements, broken_promises, sensitivities = 0, 0, defaultdict(list)
    for seed in tqdm(range(options.first_seed, options.first_seed + options.pairs), disable=None):
        pair = make_pair(seed)
        report = funcgrad.compare(pair.model, pair.route_a, pair.route_b, pair.batch)
        groups = ["bugs", pair.size, pair.precision] if pair.bug else ["harmless"]
        totals.update(groups)
        found = alarms(pair, report)
        raised.update((checker, g) for checker, alarm in found.items() for g in groups if alarm)
        codes = [cause.code for cause in report.causes]
        if from_files(pair).verdict != report.verdict:
            disagreements += 1
            tqdm.write(f"{pair.description}: the saved files get another verdict")
        if report.ok:
            sensitivities[pair.setting, pair.precision].append(report.sensitivity)
            if funcgrad.compare(pair.model, pair.route_a, with_error(pair, report), pair.batch):
                broken_promises += 1
                tqdm.write(f"{pair.description}: three times the sensitivity passes")
        if not pair.bug:
            verdicts[str(report.verdict)] += 1
        elif found["funcgrad"]:
            causes["none" if not codes else "right" if codes[0] in BUGS[pair.bug] else "wrong"] += 1
        if not (codes and codes[0] in BUGS[pair.bug] if pair.bug else report.ok):
            tqdm.write(f"{pair.description}: {report.verdict} {codes}")
    for columns in (["harmless", "bugs", *SIZES], PRECISIONS):
        rows = [[c, *(f"{raised[c, g] / max(1, totals[g]):.1%}" for g in columns)] for c in found]
        print(tabulate(rows, ["alarms raised", *(f"{g} ({totals[g]})" for g in columns)], "github"))
        print()
    rows = [[s, *(max(sensitivities[s, p], default=0) for p in PRECISIONS)] for s in SETTINGS]
    print(tabulate(rows, ["worst sensitivity", *PRECISIONS], "github", floatfmt=".1e"), end="\n\n")
    print(f"Errors of three times the sensitivity that passed: {broken_promises}.")
    print(f"Pairs whose saved files got another verdict: {disagreements}.")
    print(f"Verdicts on harmless pairs: {dict(verdicts)}. First causes: {dict(causes)}.")


if __name__ == "__main__":
    main()
