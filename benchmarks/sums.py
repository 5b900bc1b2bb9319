"""Time the summation methods against torch.sum, and the Accumulator within a training step.

Run with `python -m benchmarks.sums`. Contenders take turns, and each one's best time counts.
"""

import argparse
import statistics
import time
from functools import partial

import torch
from tabulate import tabulate

from benchmarks.timing import best_times
from benchmarks.workloads import total_loss, transformer
from funcgrad import Accumulator, reduce_sum
from funcgrad.summation.reduce import METHODS


def race(contenders, repeats):
    """A table of best times, also as multiples of the first contender's."""
    times = best_times(contenders, repeats)
    baseline = next(iter(times.values()))
    rows = [(name, 1000 * taken, taken / baseline) for name, taken in times.items()]
    return tabulate(rows, ["method", "ms", "ratio"], "github", floatfmt=".2f")


def reducers(rows, columns):
    x = torch.randn(rows, columns)
    true, bound = x.sum(0, dtype=torch.float64), rows * 2.0**-24 * x.abs().sum(0)
    contenders = {"torch.sum": partial(torch.sum, x, 0)}
    contenders |= {method: partial(reduce_sum, x, method=method) for method in METHODS}
    for name, run in contenders.items():
        assert ((run() - true).abs() <= bound).all(), f"{name} gave a wrong sum"
    return contenders


def accumulator_costs(micro_batches, repeats):
    """The time in `add` and `finish` over the rest of the same step, which cancels most noise."""
    model = transformer()[0]
    batches = [transformer()[1] for _ in range(micro_batches)]

    def timed(call, *args):
        start = time.perf_counter()
        call(*args)
        return time.perf_counter() - start

    def step(accumulator):
        passes = summing = 0.0
        for batch in batches:
            passes += timed(lambda b: (total_loss(model, b) / micro_batches).backward(), batch)
            summing += timed(accumulator.add)
        summing += timed(accumulator.finish)
        model.zero_grad()
        return summing / passes

    accumulators = {method: Accumulator(model, method=method) for method in METHODS}
    costs = [[step(accumulator) for accumulator in accumulators.values()] for _ in range(repeats)]
    medians = map(statistics.median, zip(*costs, strict=True))
    rows = zip(METHODS, medians, strict=True)
    return tabulate(rows, ["method", "added"], "github", floatfmt=".1%")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=128)
    parser.add_argument("--columns", type=int, default=524_288)
    parser.add_argument("--micro-batches", type=int, default=4, help="0 skips the Accumulator")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    torch.manual_seed(0)
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
    print(f"\nreduce_sum of {options.rows} x {options.columns} float32\n")
    print(race(reducers(options.rows, options.columns), options.repeats))
    if options.micro_batches:
        print(f"\nA 5.2M-parameter transformer, {options.micro_batches} micro-batches of 32 x 64\n")
        print(accumulator_costs(options.micro_batches, options.repeats))


if __name__ == "__main__":
    main()
