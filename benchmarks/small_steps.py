"""What a call costs beside its arithmetic, on a small model: `python -m benchmarks.small_steps`."""

from contextlib import suppress
from functools import partial

import torch
import torch.nn.functional as F
import transformers
from tabulate import tabulate
from torch import nn

from benchmarks.contenders import by_hand, new_rows, versions, vmap_grad
from benchmarks.hooks import Hooks
from benchmarks.timing import best_times


def small(n):
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 11))
    return model, (torch.randn(n, 64), torch.randint(10, (n,)))


def two_losses(model, batch):
    out = model(batch[0])
    return {
        "class": F.cross_entropy(out[:, :10], batch[1]),
        "value": F.mse_loss(out[:, 10], batch[0][:, 0]),
    }


def cosine_by_hand(losses, model):
    params = list(model.parameters())
    gradients = (torch.autograd.grad(loss, params, retain_graph=True) for loss in losses.values())
    a, b = (torch.cat([part.flatten() for part in gradient]) for gradient in gradients)
    return F.cosine_similarity(a, b, dim=0).item()


def cosine_by(package, losses, model):
    return package.grads_of(losses, model).cosines()[0, 1].item()


def logging_step(cosine, model, batch):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.0)

    def step():
        losses = two_losses(model, batch)
        logged = cosine(losses, model)
        optimizer.zero_grad()
        sum(losses.values()).backward()
        optimizer.step()
        return logged

    return step


def logging_with(package, model, batch):
    return logging_step(partial(cosine_by, package), model, batch)


def prepared(contenders, model, batch):
    """The calls, once each has given the result of the first, which is the peer."""
    runs = {}
    for name, prepare in contenders.items():
        with suppress(ImportError):  # The released commit, in a checkout without its history.
            runs[name] = prepare(model, batch)
    expected, *others = (run() for run in runs.values())
    for result in others:
        torch.testing.assert_close(result, expected, rtol=1e-4, atol=1e-5)
    return runs


def jobs():
    by_autograd = {"by hand": partial(logging_step, cosine_by_hand)}
    steps = prepared(by_autograd | versions(logging_with), *small(64))
    yield "A step that logs two losses' cosine, batch 64", steps
    heap = [[] for _ in range(3_000_000)]
    yield f"The same with {len(heap):,} more objects alive", steps
    del heap
    rows = {"vmap(grad)": vmap_grad, "by hand": by_hand(Hooks.rows), **versions(new_rows)}
    yield "All rows, batch 8", prepared(rows, *small(8))


def main():
    torch.manual_seed(0)
    assert transformers.GPT2LMHeadModel  # Loads as much as a real training script has.
    table = []
    for job, runs in jobs():
        times = best_times(runs, 4)
        peer = next(iter(times.values()))
        table += [[job, name, 1000 * spent, spent / peer] for name, spent in times.items()]
    headers = ["Job", "Method", "ms", "Times as long as the first"]
    print(tabulate(table, headers, "github", floatfmt=".2f"), end="\n\n")


if __name__ == "__main__":
    main()
