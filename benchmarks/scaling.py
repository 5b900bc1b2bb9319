"""Cost on a language model, and as the data grows: `python -m benchmarks.scaling [PART...]`."""

import subprocess
import sys
from functools import partial

import torch
from torch.utils.data import DataLoader, Subset, TensorDataset

import funcgrad
from benchmarks.timing import best_times, high_water, peak_bytes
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


def language_norms():
    model, batch = distilgpt2(32)
    runs = {
        "plain": partial(plain_pass, model, batch, language_loss),
        "norms": partial(norms_of, model, language_loss, batch),
    }
    times, peaks = best_times(runs, 2), {name: peak_bytes(run) for name, run in runs.items()}
    print(
        f"distilgpt2 norms, 32 x 64 tokens: {times['norms'] / times['plain']:.2f} plain passes of "
        f"{times['plain']:.1f} s; peak {peaks['norms'] / MIB:.0f} MiB against "
        f"{peaks['plain'] / MIB:.0f}"
    )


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
    assert all(check() for check in checks.values())
    times, size = best_times({"both": both, **checks}, 2), sum(p.nbytes for p in model.parameters())
    base = peak_bytes(both) / size
    print(
        f"distilgpt2, 8 x 64 tokens: both routes take {times['both']:.1f} s and "
        f"{base:.1f} times the parameters' size"
    )
    for name, check in checks.items():
        print(
            f"  {name}: {times[name] / times['both']:.1f} times as long, peak "
            f"{peak_bytes(check) / size:.1f} times the parameters' size"
        )


def larger_batches():
    for name, build in WORKLOADS.items():
        model, batch = build()
        n = len(batch[0])
        batches = {1: batch, 10: build(10 * n)[1]}
        times = {}
        for k, b in batches.items():  # Not in turns: each size runs on as in a training loop.
            times |= best_times({k: partial(norms_of, model, total_loss, b)}, 5)
        working = []
        for b in batches.values():
            run = partial(funcgrad.per_sample_grads, model, total_loss, b, chunk_size=n // 2)
            held = sum(rows.nbytes for rows in rows_of(run()).values())
            working.append(f"{(peak_bytes(run) - held) / MIB:.0f} (+{held / MIB:.0f} of result)")
        print(
            f"{name}, ten times the batch: {times[10] / times[1]:.1f} times as long; "
            f"MiB with a fixed chunk: {' then '.join(working)}"
        )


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
