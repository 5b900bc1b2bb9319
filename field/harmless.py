"""False alarms on real architectures: `python -m field.harmless --first-seed N`."""

import argparse
import copy
import random
import sys
import warnings
from collections import Counter
from functools import cache

import torch
import transformers
from tabulate import tabulate
from tqdm import tqdm

import funcgrad
from field.architectures import ARCHITECTURES, padded

PRECISIONS = ("float32", "bfloat16", "float16", "autocast")
STYLES = ("shuffled", "micro-batches", "checkpointing", "eager attention", "loss scaling")
_SEEDS_A_MODEL = 2500
RUINED = 0.1
"""With a larger error a gradient has no correct digit, and an alarm is no false one."""


def fresh(architecture, seed):
    torch.manual_seed(seed)
    model = architecture.build()
    # BatchNorm in training mode would make micro-batches another computation.
    return model.train(architecture.name != "resnet"), architecture.samples(16)


@cache
def trained(architecture_number, seed):
    model, samples = fresh(ARCHITECTURES[architecture_number], seed)
    optimizer, batch = torch.optim.Adam(model.parameters(), 5e-3), padded(samples)
    for _ in range(40):
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model, samples


def make_pair(seed):
    rng = random.Random(seed)
    number, weights = rng.randrange(len(ARCHITECTURES)), rng.choice(["fresh", "trained"])
    architecture, precision, style = (
        ARCHITECTURES[number],
        rng.choice(PRECISIONS),
        rng.choice(STYLES),
    )
    if weights == "trained":
        model, samples = copy.deepcopy(trained(number, seed // _SEEDS_A_MODEL))
    else:
        model, samples = fresh(architecture, seed)
    if style == "checkpointing" and not model.supports_gradient_checkpointing:
        style = "shuffled"
    dtype = getattr(torch, precision.replace("autocast", "float32"))
    batch = padded(rng.sample(samples, rng.randint(2, 6)))
    batch = {k: v.to(dtype) if v.is_floating_point() else v for k, v in batch.items()}
    count = len(batch["labels"])
    order, cut = rng.sample(range(count), count), rng.randrange(1, count)

    def backward(model, batch, rows, scale):
        part = {key: value[rows] for key, value in batch.items()}
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "autocast"):
            loss = architecture.summed_loss(model, part)
        (loss * scale / count).backward()

    def overflows(scale):
        backward(model, batch, order, 8 * scale)
        grads = [p.grad for p in model.parameters() if p.grad is not None]
        model.zero_grad()
        return not all(grad.isfinite().all() for grad in grads)

    # Without a loss scale float16 really does lose gradients, and funcgrad is right to say so.
    model, loss_scale = model.to(dtype), 2.0**12 if dtype == torch.float16 else 1.0
    while loss_scale > 1 and overflows(loss_scale):
        loss_scale /= 4

    def route_a(model, batch):
        backward(model, batch, slice(None), loss_scale)

    def route_b(model, batch):
        if style == "checkpointing":
            model.gradient_checkpointing_enable()
        if style == "eager attention":
            model.set_attn_implementation("eager")
        scale = 3.0 if style == "loss scaling" else 1.0
        for rows in (order[:cut], order[cut:]) if style == "micro-batches" else [order]:
            backward(model, batch, rows, scale * loss_scale)
        for parameter in model.parameters():
            if parameter.grad is not None and scale != 1:
                parameter.grad /= scale

    return (architecture, precision, weights, style), (model, route_a, route_b, batch)


def plain_error(model, route_a, route_b, batch):
    """The worse route's distance from a float64 copy of the model, without funcgrad.

    That of the whole gradient, or of a parameter that the other route gets right.
    """

    def gradient(route, model, batch):
        route(model, batch)
        parts = [p.grad.flatten() for p in model.parameters() if p.grad is not None]
        return [torch.cat(parts), *parts]

    wide = {k: v.double() if v.is_floating_point() else v for k, v in batch.items()}
    double = copy.deepcopy(model).double()
    double.set_experts_implementation("eager")  # The other has no float64.
    found = (gradient(route, copy.deepcopy(model), batch) for route in (route_a, route_b))
    whole, *parts = (
        [float((own - exact).norm() / exact.norm()) for own in both]
        for exact, *both in zip(gradient(route_a, double, wide), *found, strict=True)
    )
    return max(*whole, *(max(errors) for errors in parts if min(errors) < RUINED / 5))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=10_000)
    parser.add_argument("--first-seed", type=int, default=2_000_000)
    options = parser.parse_args()
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    verdicts, failures = Counter(), 0
    for seed in tqdm(range(options.first_seed, options.first_seed + options.pairs), disable=None):
        description, arguments = make_pair(seed)
        report = funcgrad.compare(*arguments)
        verdicts[description[1], str(report.verdict)] += 1
        if not report:
            error = plain_error(*arguments)
            failures += not (report.verdict == "precision_loss" and error > RUINED)
            found = f"{report.verdict}, and plain PyTorch finds an error of {error:.0%}"
            tqdm.write(f"seed {seed}: {', '.join(map(str, description))}: {found}")
    kinds = sorted({verdict for _, verdict in verdicts})
    rows = [[p, *(verdicts[p, kind] for kind in kinds)] for p in PRECISIONS]
    print(tabulate(rows, ["precision", *kinds], "github"))
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
