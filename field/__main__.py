"""Runs the cases whose names contain one of the given words, or all: `python -m field [WORD...]`.

It fails on a crash, on a result that no script has settled, and on a script that shows no gap.
"""

import logging
import runpy
import sys
import traceback
import warnings
from collections import Counter
from pathlib import Path

import torch
import transformers
from tabulate import tabulate

from field import embeddings, post_training, private, trainers, variants
from field.settled import SETTLED

SCRIPTS = Path(__file__).with_name("findings")


def outcome_of(name, check):
    try:
        report = check()
    except Exception:
        print(f"{name}: crashed\n{traceback.format_exc()}")
        return "crashed"
    found = [str(report.verdict), *(cause.code for cause in report.causes[:1])]
    if name not in SETTLED and report:
        return "passed"
    if name in SETTLED and SETTLED[name].result == " ".join(found):
        return "confirmed"
    print(f"{name}: not settled\n{report}\n", flush=True)
    return "not settled"


def main(words):
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    counts, scripts = Counter(), set()
    for group in (trainers, variants, post_training, embeddings, private):
        for name, check in group.cases():
            if not words or any(word in name for word in words):
                counts[name.partition(":")[0], outcome_of(name, check)] += 1
                scripts |= {SETTLED[name].script} if name in SETTLED else set()
    for script in sorted(scripts):
        print(f"\n{script}")
        runpy.run_path(str(SCRIPTS / script), run_name="__main__")
    kinds = ("passed", "confirmed", "not settled", "crashed")
    rows = [[g, *(counts[g, kind] for kind in kinds)] for g in dict.fromkeys(g for g, _ in counts)]
    print(f"\n{tabulate(rows, ['cases', *kinds], 'github')}")
    return any(kind in kinds[2:] for _, kind in counts)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
