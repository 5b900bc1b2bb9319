"""What a call costs beside its arithmetic, on a small model: `python -m benchmarks.small_steps`."""

import torch
import torch.nn.functional as F
import transformers
from tabulate import tabulate
from torch import nn

import funcgrad
from benchmarks.contenders import ours, vmap_grad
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


def cosine_by_funcgrad(losses, model):
    return funcgrad.grads_of(losses, model).cosines()[0, 1].item()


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


def jobs():
    """Each job's name, its peer's name, and the calls of that peer and of funcgrad."""
    model, batch = small(64)
    steps = [logging_step(cosine, model, batch) for cosine in (cosine_by_hand, cosine_by_funcgrad)]
    assert abs(steps[0]() - steps[1]()) < 1e-5
    yield "A step that logs two losses' cosine, batch 64", "by hand", steps
    heap = [[] for _ in range(3_000_000)]
    yield f"The same with {len(heap):,} more objects alive", "by hand", steps
    del heap
    model, batch = small(8)
    rows = [vmap_grad(model, batch), ours(lambda g: list(g.dense().values()))(model, batch)]
    torch.testing.assert_close(rows[0](), rows[1]())
    yield "All rows, batch 8", "vmap(grad)", rows


def main():
    torch.manual_seed(0)
    assert transformers.GPT2LMHeadModel  # Loads as much as a real training script has.
    table = []
    for job, peer, (theirs, own) in jobs():
        times = best_times({"peer": theirs, "own": own}, 4)
        milliseconds = [1000 * times["peer"], 1000 * times["own"]]
        table.append([job, peer, *milliseconds, times["own"] / times["peer"]])
    headers = ["Job", "Peer", "Peer, ms", "funcgrad, ms", "Times as long"]
    print(tabulate(table, headers, "github", floatfmt=".2f"), end="\n\n")


if __name__ == "__main__":
    main()
