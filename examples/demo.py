"""Do three losses' gradients add up to the gradient of their total? On real handwritten digits."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

import funcgrad


def losses(model, batch):
    images, labels = batch
    features = model.trunk(images)
    return {
        "classification": F.cross_entropy(model.classifier(features), labels),
        "reconstruction": 10 * F.mse_loss(model.decoder(features), images),
        "weight decay": 1e-3 * sum(p.square().sum() for p in model.parameters()),
    }


def main():
    torch.manual_seed(0)
    digits = load_digits()
    batch = torch.tensor(digits.data / 16, dtype=torch.float32), torch.tensor(digits.target)
    trunk = nn.Sequential(nn.Linear(64, 48), nn.Tanh(), nn.Linear(48, 24), nn.Tanh())
    model = nn.ModuleDict(
        {"trunk": trunk, "classifier": nn.Linear(24, 10), "decoder": nn.Linear(24, 64)}
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(60):
        optimizer.zero_grad()
        sum(losses(model, batch).values()).backward()
        optimizer.step()

    grads = funcgrad.per_loss_grads(model, losses, batch)
    report = funcgrad.check_sum(model, losses, batch)
    print(grads, report, sep="\n\n")
    return grads, report


if __name__ == "__main__":
    main()
