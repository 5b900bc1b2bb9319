"""A small classifier and routes over it, from which the tests plant their bugs."""

import torch
import torch.nn.functional as F
from torch import nn

import funcgrad
from tests.oracle import unchanged


def explained(route_a, route_b, built, verdict="mismatch"):
    model, batch = built
    with unchanged(model):
        report = funcgrad.compare(model, route_a, route_b, batch)
    assert report.verdict == verdict
    assert max(map(len, str(report).splitlines())) <= 100
    text = " ".join(f"{cause.message} {cause.where}" for cause in report.causes)
    return [cause.code for cause in report.causes], text


def classifier(middle=nn.Tanh, dtype=torch.float32, n=12):
    model = nn.Sequential(nn.Linear(6, 10), middle(), nn.Linear(10, 4)).to(dtype)
    return model, (torch.randn(n, 6).to(dtype), torch.randint(4, (n,)))


def batch_norm():
    return nn.BatchNorm1d(10)


def mean_loss(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def pieces(batch, count):
    return list(zip(*(t.tensor_split(count) for t in batch), strict=True))


def full(loss=mean_loss):
    return lambda model, batch: loss(model, batch).backward()


def accumulated(loss=mean_loss, count=3, divisor=None, each=None, last=None):
    def route(model, batch):
        for piece in pieces(batch, count):
            (loss(model, piece) / (divisor or count)).backward()
            if each:
                each(model)
        if last:
            last(model)

    return route


def through(step):
    """The loss with `step` applied to the hidden layer."""
    return lambda model, batch: F.cross_entropy(model[2](step(model[:2](batch[0]))), batch[1])


def wrong_backward(factor):
    class Identity(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return None if factor is None else grad * factor

    return Identity.apply
