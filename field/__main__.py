"""Runs the cases whose names contain one of the given words, or all: `python -m field [WORD...]`.

It fails on a crash, on a result that no script has settled, on a planted bug that is missed, and
on a script that does not show what it claims.
"""

import logging
import runpy
import sys
import traceback
import warnings
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path

import torch
import transformers

import funcgrad
from field import embeddings, post_training, private, trainers, variants, whole_trainers
from field.results import Result, checks_table, judged, outcomes_table
from field.settled import SETTLED

SCRIPTS = Path(__file__).with_name("findings")


def run(name: str, check: Callable[[], funcgrad.Report]) -> Result:
    try:
        with redirect_stdout(sys.stderr):  # The trainers' logs stay out of the tables.
            report = check()
    except Exception:
        print(f"{name}: crashed\n{traceback.format_exc()}", flush=True)
        return Result(name, "crashed", {})
    result = judged(name, report)
    print(f"{name}: {result.outcome}", flush=True)
    if not result.expected:
        print(f"{report}\n", flush=True)
    return result


def main(words: list[str]) -> bool:
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    results = []
    for group in (trainers, variants, post_training, embeddings, private, whole_trainers):
        for name, check in group.cases():
            if not words or any(word in name for word in words):
                results.append(run(name, check))
    scripts = {SETTLED[result.name].script for result in results if result.name in SETTLED}
    for script in sorted(scripts):
        print(f"\n{script}")
        runpy.run_path(str(SCRIPTS / script), run_name="__main__")
    print(f"\n{checks_table(results)}\n\n{outcomes_table(results)}")
    return not all(result.expected for result in results)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
