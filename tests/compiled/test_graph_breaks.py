"""A graph break inside a module makes Dynamo pass through funcgrad's wrapper of module calls."""

import pytest
import torch
from torch import nn

import funcgrad


class Broken(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        x = self.first(x).sin()
        torch._dynamo.graph_break()
        return self.second(x).cos()


def loss_fn(model, x):
    return model(x).mean()


def methods_in(graph):
    return tuple(node.target for node in graph.graph.nodes if node.op == "call_method")


@pytest.mark.parametrize("method", ["sin", "cos"])
def test_a_compilers_bug_on_either_side_of_the_break_is_caught(method):
    def backend(graph, _):
        for node in graph.graph.nodes:
            if node.target == method:
                node.target = "tanh"
        graph.recompile()
        return graph

    model, x = nn.Sequential(Broken()), torch.randn(3, 4)
    assert funcgrad.check_compile(model, loss_fn, x, backend="eager")
    report = funcgrad.check_compile(model, loss_fn, x, backend=backend)
    assert report.verdict == "mismatch", report
    assert report.causes[0].code == "compiled"


def watched(train, model):
    with funcgrad.watch(model):
        train()


def audited(train, _):
    assert funcgrad.audit(train)


@pytest.mark.parametrize("observed", [watched, audited])
def test_the_same_graphs_run_as_without_funcgrad(observed):
    ran, model = [], nn.Sequential(Broken())

    def backend(graph, _):
        def run(*inputs):
            ran.append(methods_in(graph))
            return graph(*inputs)

        return run

    def train():
        compiled = torch.compile(loss_fn, backend=backend)
        optimizer = torch.optim.SGD(model.parameters())
        for x in torch.randn(3, 5, 4):
            compiled(model, x).backward()
            optimizer.step()
            optimizer.zero_grad()

    train()
    expected = ran.copy()
    assert expected == [("sin",), ("cos",), ("mean",)] * 3
    ran.clear()
    torch.compiler.reset()
    observed(train, model)
    assert ran[: len(expected)] == expected
