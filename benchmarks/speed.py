"""funcgrad beside its peers, in plain passes and peak memory: `python -m benchmarks.speed`."""

import argparse
import inspect
import statistics
import sys
import warnings
from functools import partial

import torch
from tabulate import tabulate

from benchmarks.contenders import JOBS, MAX_NORM, loss_loop, sample_loop
from benchmarks.hooks import Hooks
from benchmarks.timing import best_times, measured, on_device, peak_bytes
from benchmarks.workloads import WORKLOADS, plain_pass, total_loss

SLOW = 0.6  # Seconds. A slower peer gets two calls, which keeps the whole run short.


def is_peer(method):
    return not method.startswith(("funcgrad", "released", "by hand"))


def references(model, batch, jobs):
    expected = {"Eight losses": loss_loop(model, batch)()} if "Eight losses" in jobs else {}
    if jobs == ["Eight losses"]:
        return expected
    rows = sample_loop(model, batch)()
    gram = sum(wide @ wide.T for wide in (r.flatten(1).double() for r in rows))
    norms = gram.diagonal().sqrt()
    scales = (MAX_NORM / norms).clamp(max=1).float()
    sums = [torch.tensordot(scales, r, 1) for r in rows]
    return expected | {"All rows": rows, "Norms": norms, "Clipped sum": sums, "Gram matrix": gram}


def is_right(result, expected):
    # One ReLU that rounding tips moves a row by about 1e-3. A wrong method is off by far more.
    pairs = zip(result, expected, strict=True) if isinstance(result, list) else [(result, expected)]
    return all((a - b).norm() <= 1e-2 * b.norm() for a, b in pairs)


def measure(workload, jobs, repeats, peers, scale):
    """By job and method: the time in plain passes and the peak bytes, or why there are none."""
    torch.manual_seed(0)
    build = WORKLOADS[workload]
    model, batch = on_device(*build(scale * inspect.signature(build).parameters["n"].default))
    expected, results = references(model, batch, jobs), {}
    plain = partial(plain_pass, model, batch)
    for job in jobs:
        ready, first = {}, {}
        for method, prepare in JOBS[job].items():
            if is_peer(method) and not peers:
                continue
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
        once = [method for method in ready if first[method][0] > SLOW and is_peer(method)]
        times = best_times({"plain": plain, **ready}, repeats, once)
        for method in ready:
            spent, peak = first[method]
            if method not in once:
                peak = peak_bytes(ready[method])
            results[job, method] = min(spent, times[method]) / times["plain"], peak
    limits = {"No weight gradients": partial(Hooks(model, total_loss).taps, batch)}
    if "All rows" in jobs:
        limits["Only zeroing the rows"] = lambda: [r.zero_() for r in expected["All rows"]]
    times = best_times({"plain": plain, **limits}, 1)
    results |= {(name, ""): f"{times[name] / times['plain']:.2f}" for name in limits}
    results["One plain pass", ""] = (
        f"{1000 * times['plain']:.1f} ms ({peak_bytes(plain) / 2**20:.0f})"
    )
    return results


def gains(results, job, ours, others):
    """How many times as fast as the fastest of `others`: the geometric mean, and the worst."""
    ratios = []
    for result in results.values():
        times = [result[job, other][0] for other in others if isinstance(result[job, other], tuple)]
        if times:
            ratios.append(min(times) / result[job, ours][0])
    return f"{statistics.geometric_mean(ratios):.2f} ({min(ratios):.2f})" if ratios else ""


def comparisons(results):
    keys = list(next(iter(results.values())))
    for job, ours in (key for key in keys if key[1].startswith("funcgrad")):
        methods = [method for its_job, method in keys if its_job == job]
        groups = [
            list(filter(is_peer, methods)),
            [ours.replace("funcgrad", "released")],
            [method for method in methods if method == "by hand"],
        ]
        passes = statistics.geometric_mean(result[job, ours][0] for result in results.values())
        yield [job, ours, passes, *(gains(results, job, ours, others) for others in groups)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--scale", type=int, default=1, help="of each batch, to fill a GPU")
    parser.add_argument("--no-peers", dest="peers", action="store_false", help="for tuning")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    results = {
        name: measure(name, options.jobs, options.repeats, options.peers, options.scale)
        for name in options.workloads
    }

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
        "Speed (at worst) over the fastest peer",
        "Over the released commit",
        "Over hooks by hand",
    ]
    print(tabulate(comparisons(results), headers, "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
