"""funcgrad beside its peers, in plain passes and peak memory: `python -m benchmarks.speed`."""

import argparse
import statistics
import sys
import warnings
from functools import partial

import torch
from tabulate import tabulate

from benchmarks.contenders import JOBS, MAX_NORM, loss_loop, sample_loop
from benchmarks.timing import best_times, measured, peak_bytes, times_after_a_pause
from benchmarks.workloads import WORKLOADS, plain_pass

PAUSED, ALONE = "All rows after a pause of 3 s", ("vmap(grad)", "funcgrad, new memory")
SLOW = 0.6  # Seconds. A slower method gets two calls, which keeps the whole run short.


def references(model, batch):
    rows = sample_loop(model, batch)()
    gram = sum(r.flatten(1).double() @ r.flatten(1).double().T for r in rows)
    norms = gram.diagonal().sqrt()
    scales = (MAX_NORM / norms).clamp(max=1).float()
    return {
        "All rows": rows,
        "Norms": norms,
        "Clipped sum": [torch.tensordot(scales, r, 1) for r in rows],
        "Gram matrix": gram,
        "Eight losses": loss_loop(model, batch)(),
    }


def is_right(result, expected):
    # One ReLU that rounding tips moves a row by about 1e-3. A wrong method is off by far more.
    pairs = zip(result, expected, strict=True) if isinstance(result, list) else [(result, expected)]
    return all((a - b).norm() <= 1e-2 * b.norm() for a, b in pairs)


def measure(workload, jobs, repeats):
    """By job and method: the time in plain passes and the peak bytes, or why there are none."""
    torch.manual_seed(0)
    model, batch = WORKLOADS[workload]()
    expected, results = references(model, batch), {}
    plain = partial(plain_pass, model, batch)
    for job in jobs:
        ready, first = {}, {}
        for method, prepare in JOBS[job].items():
            try:
                run = prepare(model, batch)
                result, *first[method] = measured(run)
                right = is_right(result, expected[job])
                del result
            except Exception as error:
                if method.startswith("funcgrad"):
                    raise
                print(f"{workload}, {method}: {error!r:.150}", file=sys.stderr)
                results[job, method] = (
                    "not installed" if isinstance(error, ImportError) else "raises"
                )
                continue
            assert right or not method.startswith("funcgrad"), (workload, job, method)
            results[job, method] = "wrong"
            ready |= {method: run} if right else {}
        # These two are meant to be timed in a loop, and their first calls get new pages.
        looping = ("funcgrad, new memory", "funcgrad, reused memory")
        once = [method for method in ready if first[method][0] > SLOW and method not in looping]
        times = best_times({"plain": plain, **ready}, repeats, once)
        for method, run in ready.items():
            spent, peak = first[method]
            peak = peak if method in once else peak_bytes(run)
            results[job, method] = min(spent, times[method]) / times["plain"], peak
        if job == "All rows":
            alone = {method: ready[method] for method in ALONE}
            for method, spent in times_after_a_pause(alone, repeats).items():
                results[PAUSED, method] = spent / times["plain"], results[job, method][1]
    rows = expected["All rows"]
    times = best_times({"plain": plain, "zero": lambda: [r.zero_() for r in rows]}, 1)
    results["Only zeroing the rows", ""] = f"{times['zero'] / times['plain']:.2f}"
    results["One plain pass", ""] = (
        f"{1000 * times['plain']:.0f} ms ({peak_bytes(plain) / 2**20:.0f})"
    )
    return results


def comparisons(results):
    """For each of funcgrad's entries, how many times as fast it is as the fastest peer."""
    keys = list(next(iter(results.values())))
    for job, ours in (key for key in keys if key[1].startswith("funcgrad")):
        peers = [key for key in keys if key[0] == job and not key[1].startswith("funcgrad")]
        passes, gains = [], []
        for result in results.values():
            passes.append(result[job, ours][0])
            times = [result[peer][0] for peer in peers if isinstance(result[peer], tuple)]
            if times:
                gains.append(min(times) / passes[-1])
        summary = [statistics.geometric_mean(gains), min(gains)] if gains else [None, None]
        yield [job, ours, statistics.geometric_mean(passes), *summary]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--repeats", type=int, default=2)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    results = {name: measure(name, options.jobs, options.repeats) for name in options.workloads}

    def cell(value):
        return value if isinstance(value, str) else f"{value[0]:.2f} ({value[1] / 2**20:.0f})"

    print(
        f"torch {torch.__version__}, {torch.get_num_threads()} threads. Plain passes (peak MiB).\n"
    )
    keys = next(iter(results.values()))
    rows = [[*key, *(cell(r[key]) for r in results.values())] for key in keys]
    print(tabulate(rows, ["Job", "Method", *results], "github"), end="\n\n")
    headers = [
        "Geometric mean",
        "Method",
        "Plain passes",
        "Speed over the fastest peer",
        "At worst",
    ]
    print(tabulate(comparisons(results), headers, "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
