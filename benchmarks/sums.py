"""Time the summation methods against torch.sum, and the Accumulator against adding into .grad.

Run with `python -m benchmarks.sums`. Contenders take turns, and each one's best time counts.
"""

import argparse
import time
from functools import partial

import torch
import torch.nn.functional as F
from tabulate import tabulate
from torch import nn

from funcgrad import Accumulator, reduce_sum
from funcgrad.summation.reduce import METHODS


def race(contenders, repeats):
    """A table of best times, also as multiples of the first contender's."""
    times = {name: [] for name in contenders}
    for _ in range(repeats):
        for name, run in contenders.items():
            start = time.perf_counter()
            run()
            times[name].append(time.perf_counter() - start)
    baseline = min(next(iter(times.values())))
    rows = [(name, 1000 * min(taken), min(taken) / baseline) for name, taken in times.items()]
    return tabulate(rows, headers=["method", "ms", "ratio"], floatfmt=".2f")


def reducers(rows, columns):
    x = torch.randn(rows, columns)
    true, bound = x.sum(0, dtype=torch.float64), rows * 2.0**-24 * x.abs().sum(0)
    contenders = {"torch.sum": partial(torch.sum, x, 0)}
    contenders |= {method: partial(reduce_sum, x, method=method) for method in METHODS}
    for name, run in contenders.items():
        assert ((run() - true).abs() <= bound).all(), f"{name} gave a wrong sum"
    return contenders


def training_steps(micro_batches):
    block = nn.TransformerEncoderLayer(256, 4, 1024, dropout=0.0, batch_first=True, norm_first=True)
    trunk = nn.Sequential(
        nn.Embedding(8000, 256), nn.TransformerEncoder(block, 4, enable_nested_tensor=False)
    )
    head = nn.Linear(256, 10)
    model = nn.ModuleList([trunk, head])
    tokens = torch.randint(8000, (micro_batches, 32, 64))
    labels = torch.randint(10, (micro_batches, 32))

    def step(accumulator=None):
        for x, y in zip(tokens, labels, strict=True):
            (F.cross_entropy(head(trunk(x).mean(1)), y) / micro_batches).backward()
            if accumulator is not None:
                accumulator.add()
        if accumulator is not None:
            accumulator.finish()
        model.zero_grad()

    accumulating = {method: partial(step, Accumulator(model, method=method)) for method in METHODS}
    return {".grad": step} | accumulating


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
        print(race(training_steps(options.micro_batches), options.repeats))


if __name__ == "__main__":
    main()
