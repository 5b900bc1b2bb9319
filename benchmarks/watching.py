"""What `watch` costs beside the plain loop, and its memory: `python -m benchmarks.watching`."""

import gc
import statistics
import tracemalloc
from contextlib import nullcontext
from functools import partial

import torch
import torch.nn.functional as F
from tabulate import tabulate

import funcgrad
from benchmarks.timing import clock, on_device, peak_bytes
from benchmarks.workloads import cnn, mlp, resnet, small_vit, transformer

STEPS, REPEATS = 10, 3
"""Ten steps in a row hold one that is measured by default."""


def step(model, optimizer, batch):
    F.cross_entropy(model(batch[0]), batch[1]).backward()
    optimizer.step()
    optimizer.zero_grad()


def seconds(model, batch, every):
    """Of the first step, which also checks that samples do not mix, and of each later one."""
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)
    with funcgrad.watch(model, optimizer, every) if every else nullcontext() as watching:
        start = clock()
        step(model, optimizer, batch)
        second = clock()
        for _ in range(STEPS):
            step(model, optimizer, batch)
        end = clock()
    assert not every or watching.steps[-1].sample_norms is not None, watching
    return second - start, (end - second) / STEPS


def times():
    rows = []
    for build in (cnn, resnet, transformer, small_vit):
        name, (model, batch) = build.__name__, on_device(*build())
        turns = [[seconds(model, batch, every) for every in (None, 1, 10)] for _ in range(REPEATS)]
        plain, always, default = (
            min(later for _, later in own) for own in zip(*turns, strict=True)
        )
        first = min(turn[2][0] for turn in turns)
        rows.append([name, 1000 * plain, always / plain, default / plain, first / plain])
    means = [statistics.geometric_mean(row[i] for row in rows) for i in (2, 3, 4)]
    headers = ["workload", "plain step, ms", "every=1", "every=10", "first step"]
    print(tabulate([*rows, ["geometric mean", None, *means]], headers, floatfmt=".2f"))


def memory():
    model, batch = mlp(16)
    optimizer, rows = torch.optim.SGD(model.parameters(), lr=1e-4), []

    def train(steps):
        for _ in range(steps):
            step(model, optimizer, batch)
            watching.steps.clear()

    tracemalloc.start()
    with funcgrad.watch(model, optimizer) as watching:
        train(20)
        for steps in (100, 1000):
            rise = peak_bytes(partial(train, steps))
            gc.collect()
            rows.append([steps, rise / 2**20, tracemalloc.get_traced_memory()[0] / 2**10])
    tracemalloc.stop()
    headers = ["steps", "rise of the peak, MiB", "Python's memory without the records, KiB"]
    print(tabulate(rows, headers, floatfmt=".0f"))


if __name__ == "__main__":
    torch.manual_seed(0)
    times()
    memory()
