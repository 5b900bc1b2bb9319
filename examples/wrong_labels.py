"""Which training samples carry a wrong label? Those with the largest gradients, mostly."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import funcgrad

PLANTED = 20


def loss_fn(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def main():
    torch.manual_seed(0)
    digits = load_digits()
    images, labels = torch.tensor(digits.data / 16).float(), torch.tensor(digits.target)
    planted = torch.randperm(len(labels))[:PLANTED]
    labels[planted] = (labels[planted] + torch.randint(1, 10, (PLANTED,))) % 10

    model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(80):
        optimizer.zero_grad()
        loss_fn(model, (images, labels)).backward()
        optimizer.step()

    result = funcgrad.scan(model, loss_fn, DataLoader(TensorDataset(images, labels), 256))
    found = {*result.largest(2 * PLANTED)} & {*planted.tolist()}
    print(result)
    print(
        f"\nThe {2 * PLANTED} largest of {len(labels)} hold {len(found)} of the "
        f"{PLANTED} planted labels."
    )
    return len(found)


if __name__ == "__main__":
    main()
