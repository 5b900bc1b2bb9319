"""Cost on a language model, and as the data grows: `python -m benchmarks.scaling [PART...]`."""

import subprocess
import sys
from functools import partial

import torch
from tabulate import tabulate
from torch.utils.data import DataLoader, Subset, TensorDataset

import funcgrad
from benchmarks.timing import best_times, high_water, measured, peak_bytes
from benchmarks.workloads import WORKLOADS, mlp, plain_pass, total_loss
from funcgrad.gradients.rows.result import rows_of

MIB = 2**20


def distilgpt2(sentences):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    ids = torch.randint(50_000, (sentences, 64))
    return model, {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids}


def language_loss(model, batch):
    return model(**batch).loss


def norms_of(model, loss_fn, batch, **options):
    return funcgrad.per_sample_grads(model, loss_fn, batch, **options).norms()


def show(rows, headers):
    print(tabulate(rows, headers, "github", disable_numparse=True), end="\n\n")


def language_norms():
    model, batch = distilgpt2(32)
    _, plain, plain_peak = measured(partial(plain_pass, model, batch, language_loss))
    _, spent, peak = measured(partial(norms_of, model, language_loss, batch))
    time = f"{spent / plain:.2f} plain passes of {plain:.1f} s"
    memory = f"{peak / MIB:,.0f} MiB, against {plain_peak / MIB:,.0f} for a plain pass"
    show([["Per-sample norms, 32 x 64 tokens", time, memory]], ["Job", "Time", "Peak memory"])


def language_check():
    model, batch = distilgpt2(8)

    def full(model, batch):
        language_loss(model, batch).backward()

    def accumulated(model, batch):
        for rows in torch.arange(8).split(2):
            (
                language_loss(model, {key: value[rows] for key, value in batch.items()}) / 4
            ).backward()

    def both():
        for route in (full, accumulated):
            route(model, batch)
            model.zero_grad()

    checks = {
        "compare": partial(funcgrad.compare, model, full, accumulated, batch),
        "check_accumulation": partial(
            funcgrad.check_accumulation, model, language_loss, batch, micro_batch_size=2
        ),
    }
    both()  # Loads the weights' pages and starts the threads.
    _, base, base_peak = measured(both)
    size = sum(p.nbytes for p in model.parameters())
    rows = [["Both routes alone", f"{base:.1f} s", f"{base_peak / size:.1f}"]]
    for name, check in checks.items():
        report, spent, peak = measured(check)
        assert report
        rows.append([f"A passing `{name}`", f"{spent / base:.1f} times that", f"{peak / size:.1f}"])
    show(rows, ["8 x 64 tokens", "Time", "Peak memory over the parameters' size"])


def larger_batches():
    columns = []
    for build in WORKLOADS.values():
        model, batch = build()
        n, times, working, held = len(batch[0]), [], [], []
        for b in (batch, build(10 * n)[1]):  # Not in turns: each runs on as in a training loop.
            run = partial(funcgrad.per_sample_grads, model, total_loss, b, chunk_size=n // 2)
            grads, _, peak = measured(run)
            held.append(sum(rows.nbytes for rows in rows_of(grads).values()))
            working.append(peak - held[-1])
            del grads
            times += best_times({"norms": partial(norms_of, model, total_loss, b)}, 2).values()
        sizes = [" to ".join(f"{size / MIB:,.0f}" for size in pair) for pair in (working, held)]
        columns.append([f"{times[1] / times[0]:.1f}", *sizes])
    titles = [
        "Growth of the time for norms",
        "Working memory with a fixed `chunk_size`, MiB",
        "The result itself, MiB",
    ]
    show(zip(titles, *columns, strict=True), ["Ten times the batch", *WORKLOADS])


def scan_once(samples):
    model, batch = mlp(6_000)
    data = Subset(TensorDataset(*batch), torch.arange(int(samples)) % 6_000)
    run = partial(funcgrad.scan, model, total_loss, DataLoader(data, 128))
    funcgrad.scan(model, total_loss, [tuple(t[:128] for t in batch)])  # Imports and thread pools.
    print(f"scan of {samples} samples on the mlp: rises by {peak_bytes(run) / MIB:.0f} MiB", end="")
    print(f", to {high_water() / MIB:.0f} MiB for the process")


def scan_memory():
    for samples in ("6000", "60000"):  # Each in a new process, with a heap of its own.
        subprocess.run(
            [sys.executable, "-m", "benchmarks.scaling", "scan_once", samples], check=True
        )


if __name__ == "__main__":
    torch.manual_seed(0)
    parts = {f.__name__: f for f in (language_norms, language_check, larger_batches, scan_memory)}
    if sys.argv[1:2] == ["scan_once"]:
        scan_once(sys.argv[2])
    else:
        for part in sys.argv[1:] or parts:
            parts[part]()
