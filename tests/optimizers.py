"""Optimizers with planted bugs."""

import torch


class HandWrittenAdam(torch.optim.Optimizer):
    """It shares no name with PyTorch's, apart from `lr`."""

    def __init__(self, params, lr=1e-3, bug=""):
        super().__init__(params, {"lr": lr})
        self.bug = bug

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                state, grad = self.state[weight], weight.grad
                count = state["count"] = state.get("count", 0) + 1
                mean = state["mean"] = 0.9 * state.get("mean", 0) + 0.1 * grad
                square = state["square"] = 0.999 * state.get("square", 0) + 0.001 * grad * grad
                if self.bug != "no bias correction":
                    mean, square = mean / (1 - 0.9**count), square / (1 - 0.999**count)
                is_inside = self.bug == "eps in the root"
                root = (square + 1e-8).sqrt() if is_inside else square.sqrt() + 1e-8
                weight -= group["lr"] * mean / root


def decaying(params, ndim):
    """AdamW that only decays the weights with so many dimensions."""
    params = list(params)
    decayed, others = ([p for p in params if (p.ndim == ndim) == flag] for flag in (True, False))
    return torch.optim.AdamW([{"params": decayed}, {"params": others, "weight_decay": 0.0}])
