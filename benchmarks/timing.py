"""Best times of contenders that take turns, and peak memory (on Linux)."""

import ctypes
import gc
import itertools
import math
import time
from pathlib import Path


def best_times(contenders, repeats):
    """Each runs three times a turn, as in a training loop; more if quick, once if very slow."""
    times = dict.fromkeys(contenders, math.inf)
    for _ in range(repeats):
        for name, run in contenders.items():
            turn = time.perf_counter()
            for call in itertools.count():
                spent = time.perf_counter() - turn
                if spent > (0.25 if call >= 3 else 4):
                    break
                start = time.perf_counter()
                result = run()
                times[name] = min(times[name], time.perf_counter() - start)
                del result
    return times


def _status(field):
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])


def high_water():
    return _status("VmHWM")


def peak_bytes(run):
    """How far the resident memory rises during `run`."""
    if not Path("/proc/self/clear_refs").exists():
        return math.nan
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    before = _status("VmRSS")
    run()
    return high_water() - before
