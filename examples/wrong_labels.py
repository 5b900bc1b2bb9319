"""Which training samples carry a wrong label? Those with the largest gradients, mostly.

Ranking by loss does the same job for one forward pass, so the example counts what each finds.
"""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import funcgrad


def loss_fn(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def trial(count, steps):
    """Plant wrong labels, train, and scan. Returns the scan and the planted samples."""
    torch.manual_seed(0)
    digits = load_digits()
    images, labels = torch.tensor(digits.data / 16).float(), torch.tensor(digits.target)
    planted = torch.randperm(len(labels))[:count]
    labels[planted] = (labels[planted] + torch.randint(1, 10, (count,))) % 10

    model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(steps):
        optimizer.zero_grad()
        loss_fn(model, (images, labels)).backward()
        optimizer.step()
    loader = DataLoader(TensorDataset(images, labels), 256)
    return funcgrad.scan(model, loss_fn, loader), {*planted.tolist()}


def found(result, planted, top):
    """How many planted labels are among the first `top` by gradient norm, and by loss."""
    by_loss = result.indices[result.losses.topk(top).indices].tolist()
    return len(planted & {*result.largest(top)}), len(planted & {*by_loss})


def main():
    result, planted = trial(20, steps=80)
    print(result)
    by_norm, by_loss = found(result, planted, 40)
    print(f"\nOf 20 planted labels, the top 40 hold {by_norm} by norm and {by_loss} by loss.")
    for steps in (80, 300):  # The longer the training, the more wrong labels it has learnt.
        counts = found(*trial(100, steps), 100)
        print(
            f"Of 100, after {steps} steps, the top 100 hold {counts[0]} by norm and "
            f"{counts[1]} by loss."
        )
    print("To find wrong labels, try the loss first. The norm tells who moves the weights most.")
    return by_norm


if __name__ == "__main__":
    main()
