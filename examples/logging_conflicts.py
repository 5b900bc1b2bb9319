"""When do two losses start to pull against each other? Logged inside an ordinary training loop."""

import torch
import torch.nn.functional as F
from torch import nn

import funcgrad


def main():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 24), nn.Tanh(), nn.Linear(24, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    x = torch.randn(256, 6)
    target = x[:, :1] - x[:, 1:2]

    cosines = []
    for step in range(101):
        out = model(x)
        losses = {"fit": F.mse_loss(out, target), "small outputs": 0.3 * out.square().mean()}
        if step % 20 == 0:
            grads = funcgrad.grads_of(losses, model)  # The graph stays usable.
            norms = ", ".join(
                f"{k} {n:.3f}" for k, n in zip(grads.labels, grads.norms(), strict=True)
            )
            cosines.append(grads.cosines()[0, 1].item())
            print(f"step {step:3}: gradient norms: {norms}; cosine {cosines[-1]:+.2f}")
        optimizer.zero_grad()
        sum(losses.values()).backward()
        optimizer.step()
    return cosines


if __name__ == "__main__":
    main()
