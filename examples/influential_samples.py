"""Which training samples pushed the model towards a test error?

To first order, a step on a sample lowers the test loss by the learning rate times the inner product
of the two gradients. Summed over training, that ranks the samples. Training again tests the answer.
"""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

import funcgrad

TRAIN, STEPS, EVERY, RATE, REMOVED = 1200, 300, 20, 0.5, 10


def loss_fn(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def train(batch, watch=lambda model: None):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=RATE)
    for step in range(STEPS):
        if step % EVERY == EVERY // 2:
            watch(model)
        optimizer.zero_grad()
        loss_fn(model, batch).backward()
        optimizer.step()
    return model


def main():
    digits = load_digits()
    images, labels = torch.tensor(digits.data / 16).float(), torch.tensor(digits.target)
    training = images[:TRAIN], labels[:TRAIN]
    with_all = train(training)
    guesses = with_all(images).argmax(1)
    error = TRAIN + int((guesses != labels)[TRAIN:].nonzero()[0])
    test = images[error, None], labels[error, None]
    print(f"The first test error is image {error}: a {labels[error]} read as {guesses[error]}.")

    influence = torch.zeros(TRAIN)

    def watch(model):
        rows = funcgrad.per_sample_grads(model, loss_fn, training)
        products = rows.dot(funcgrad.per_sample_grads(model, loss_fn, test))  # [TRAIN, 1]
        influence.add_(products[:, 0], alpha=EVERY * RATE / TRAIN)

    train(training, watch)
    order = influence.argsort()
    for title, samples in {"raised": order[:5], "lowered": order[-5:].flip(0)}.items():
        listed = ", ".join(f"{i} (a {labels[i]}, {-influence[i]:+.2f})" for i in samples.tolist())
        print(f"These {title} its loss most: {listed}")

    kept = {
        "all samples": order,
        f"all but the {REMOVED} most harmful": order[REMOVED:],
        f"all but the {REMOVED} most helpful": order[:-REMOVED],
        f"all but {REMOVED} at random": torch.randperm(TRAIN)[REMOVED:],
    }
    losses = {k: loss_fn(train((images[i], labels[i])), test).item() for k, i in kept.items()}
    for title, loss in losses.items():
        print(f"Its loss after training on {title}: {loss:.2f}")
    return list(losses.values())


if __name__ == "__main__":
    main()
