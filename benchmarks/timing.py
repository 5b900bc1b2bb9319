"""Best times of contenders that take turns, and peak memory (on Linux)."""

import ctypes
import gc
import itertools
import math
import os
import time
from pathlib import Path

import torch

import funcgrad

# `benchmarks.speed` and `benchmarks.watching` run there.
DEVICE = torch.device(os.environ.get("BENCH_DEVICE", "cpu"))

# On a busy machine, set this and OMP_NUM_THREADS=1: only the process's own time then counts.
_now = time.process_time if os.environ.get("BENCH_CPU_TIME") else time.perf_counter


def clock():
    if DEVICE.type != "cpu":
        torch.accelerator.synchronize()
    return _now()


def on_device(model, batch):
    return model.to(DEVICE), tuple(tensor.to(DEVICE) for tensor in batch)


def timed(run):
    start = clock()
    result = run()
    spent = clock() - start
    del result
    return spent


def best_times(contenders, repeats, once=()):
    """Each runs three times a turn, as in a training loop; more if quick, once if very slow.

    Those named in `once` make a single call in all.
    """
    times = {name: timed(run) if name in once else math.inf for name, run in contenders.items()}
    for _ in range(repeats):
        for name, run in contenders.items():
            if name in once:
                continue
            turn = clock()
            for call in itertools.count():
                if clock() - turn > (0.25 if call >= 3 else 2.5):
                    break
                times[name] = min(times[name], timed(run))
    return times


def _status(field):
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])


def high_water():
    return _status("VmHWM")


def peak_bytes(run):
    """How far the resident memory rises during `run`."""
    return measured(run)[2]


def measured(run):
    """One call's result, its time, and how far the resident memory, or the device's, rises."""
    if DEVICE.type != "cpu":
        gc.collect()
        torch.accelerator.reset_peak_memory_stats()
        before, start = torch.accelerator.memory_allocated(), clock()
        return run(), clock() - start, torch.accelerator.max_memory_allocated() - before
    if not Path("/proc/self/clear_refs").exists():
        start = clock()
        return run(), clock() - start, math.nan
    gc.collect()
    funcgrad.empty_cache()  # Or memory that an earlier call has kept would count as free.
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    before, start = _status("VmRSS"), clock()
    return run(), clock() - start, high_water() - before
