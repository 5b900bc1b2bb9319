"""What an audit costs in time, and on a rank in memory: `python -m benchmarks.audits [PART...]`."""

import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

import funcgrad

SCRIPTS = Path(__file__).with_name("scripts")
MIB = 2**20


def trainer_time():
    command = [sys.executable, SCRIPTS / "trainer.py"]
    spent = []
    for _ in range(2):  # The first run fills the caches.
        start = time.perf_counter()
        subprocess.run([*command, "1"], check=True, capture_output=True)
        spent.append(time.perf_counter() - start)
    start = time.perf_counter()
    subprocess.run([*command, "3"], check=True, capture_output=True)
    three = time.perf_counter() - start
    runs = []
    start = time.perf_counter()
    assert funcgrad.audit([*command, "100"], progress=lambda _: runs.append(time.perf_counter()))
    audit, first = time.perf_counter() - start, runs[1] - runs[0]
    print(f"Three steps: {three:.1f} s alone, and {first:.1f} s in the first run, ", end="")
    print(f"which is {first / three:.2f} times that.")
    print(f"Trainer on distilgpt2: {min(spent):.1f} s to the end of its first step.")
    print(f"A passing audit: {len(runs)} runs and {audit:.1f} s, ", end="")
    print(f"which is {audit / min(spent):.1f} times that.")


def _peak_of_a_rank(command, ranks):
    """The high-water mark, which outlasts each look, of the largest process under the command."""
    # Otherwise malloc keeps freed tensors, and the mark is that of its fragments.
    settings = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node"]
    command = [*command, *torchrun, str(ranks), str(SCRIPTS / "sharded.py")]
    with TemporaryDirectory() as folder:
        process, peak = (
            psutil.Popen(command, cwd=folder, env=settings, stdout=subprocess.DEVNULL),
            0,
        )
        while process.poll() is None:
            time.sleep(0.1)
            peak = max([peak, *map(_high_water, process.children(recursive=True))])
    assert process.returncode == 0
    return peak


def _high_water(process):
    try:
        status = Path(f"/proc/{process.pid}/status").read_text()
        return 1024 * int(status.split("VmHWM:")[1].split()[0])
    except (OSError, IndexError):  # It has just ended.
        return 0


def sharded_memory():
    extra = {}
    for ranks in (2, 4):
        plain = _peak_of_a_rank([], ranks)
        audited = _peak_of_a_rank([sys.executable, "-m", "funcgrad", "audit", "--"], ranks)
        extra[ranks] = audited - plain
        print(f"FSDP2 on {ranks} ranks: {plain / MIB:,.0f} MiB a rank alone, ", end="")
        print(f"and {extra[ranks] / MIB:,.0f} MiB more in an audit.")
    print(f"The extra memory on 4 ranks is {extra[4] / extra[2]:.2f} of that on 2.")


if __name__ == "__main__":
    parts = {f.__name__: f for f in (trainer_time, sharded_memory)}
    for part in sys.argv[1:] or parts:
        parts[part]()
