"""A hand-written recurrent cell trains a little differently from autograd. Rounding, or a bug?"""

import torch
import torch.nn.functional as F
from torch import nn

import funcgrad


def cell(drive, state, weight):
    return torch.tanh(drive + state @ weight.T)


class Cell(torch.autograd.Function):
    @staticmethod
    def forward(ctx, drive, state, weight, leak):
        out = cell(drive, state, weight)
        ctx.save_for_backward(state, weight, out)
        ctx.leak = leak
        return out

    @staticmethod
    def backward(ctx, grad):
        state, weight, out = ctx.saved_tensors
        inner = grad * (1 - out) * (1 + out)
        return inner, (1 - ctx.leak) * inner @ weight, inner.T @ state, None


def route_through(step):
    def route(model, sequences):
        state = sequences.new_zeros(len(sequences), 16)
        for drive in model.read(sequences).unbind(1):
            state = step(drive, state, model.recur.weight)
        F.mse_loss(model.write(state), sequences[:, 0]).backward()

    return route


def main():
    torch.manual_seed(0)
    model = nn.ModuleDict(
        {
            "read": nn.Linear(2, 16),
            "recur": nn.Linear(16, 16, bias=False),
            "write": nn.Linear(16, 2),
        }
    )
    batches = torch.randn(60, 32, 6, 2).unbind()
    reports = []
    for leak in (0.0, 1e-3):
        by_hand = route_through(lambda *inputs, leak=leak: Cell.apply(*inputs, leak))
        report = funcgrad.check_drift(
            model,
            route_through(cell),
            by_hand,
            batches,
            optimizer=lambda p: torch.optim.Adam(p, lr=0.01),
        )
        print(f"With {leak:.1%} of the state's gradient lost:\n{report}\n")
        reports.append(report)
    return reports


if __name__ == "__main__":
    main()
