"""Inductor with its generated C++. A cold cache makes each of these take many seconds."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import funcgrad
from tests.compiled.planted import codes, in_inductor, silu_slope, text_of, under_autocast
from tests.routes import accumulated, classifier, full, mean_loss, through

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:`torch.jit.script_method` is deprecated"),
]


class Residual(nn.Sequential):
    def forward(self, x):
        return (x + super().forward(x)).relu()


def resnet():
    def layer(inputs):
        return nn.Conv2d(inputs, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8)

    stem, block = (*layer(3), nn.ReLU(), nn.MaxPool2d(2)), Residual(*layer(8), nn.ReLU(), *layer(8))
    model = nn.Sequential(*stem, block, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4))
    return model, (torch.randn(8, 3, 12, 12), torch.randint(4, (8,))), mean_loss


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(
        vocab_size=64, hidden_size=32, intermediate_size=48, num_hidden_layers=1, **heads
    )

    def loss(model, tokens):
        return model(tokens, labels=tokens, use_cache=False).loss

    return LlamaForCausalLM(config), torch.randint(64, (4, 12)), loss


def mlp():
    return *classifier(nn.SiLU), mean_loss


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("build", [mlp, resnet, llama])
def test_clean_inductor_passes(build, half):
    model, batch, loss = build()
    report = funcgrad.check_compile(model, under_autocast(loss) if half else loss, batch)
    assert report.ok, report
    assert "entirely in float64" in report.evidence


@pytest.mark.parametrize(("error", "half"), [(1e-4, False), (1e-2, True)])
def test_a_wrong_decomposition_is_named(error, half):
    model, batch, loss = mlp()
    with in_inductor({torch.ops.aten.silu_backward.default: silu_slope(1 + error)}):
        report = funcgrad.check_compile(model, under_autocast(loss) if half else loss, batch)
    assert (report.verdict, codes(report)) == ("mismatch", ["compiled"])
    assert "compiled backward pass" in text_of(report)
    assert "decomposition of 'aten.silu_backward.default'" in text_of(report)


@pytest.mark.parametrize("shared", [False, True])
def test_wrong_generated_code(shared):
    from torch._inductor import lowering

    model, batch = classifier(nn.Identity)
    aten, loss = torch.ops.aten, through(torch.erf)
    wrong = {aten.erf.default: lowering.lowerings[aten.tanh.default]}
    uncached = torch.compiler.config.patch(cache_key_tag="erf as tanh")
    with mock.patch.dict(lowering.lowerings, wrong), uncached:
        route = full(torch.compile(loss))
        report = funcgrad.compare(model, route if shared else full(loss), route, batch)
    assert (report.verdict, codes(report)) == ("mismatch", ["compiled"])
    assert "the kernel generated" in text_of(report)
    assert "compiled forward pass" in text_of(report)


def test_a_wrong_rewrite_gets_the_option_that_cures_it():
    def over_queries(model, x):
        q, k, v = model(x).chunk(3, -1)
        return (q @ k.transpose(-2, -1)).div(2.0).softmax(dim=-2).matmul(v).square().mean()

    model, x = nn.Linear(4, 12), torch.randn(2, 2, 5, 4)
    report = funcgrad.check_compile(model, over_queries, x)
    if report.ok:
        pytest.skip("this release's Inductor minds the axis of the softmax")
    assert "options={'pattern_matcher': False}" in text_of(report)
    assert funcgrad.check_compile(model, over_queries, x, options={"pattern_matcher": False}).ok


def test_inductors_own_random_numbers():
    model, batch = classifier(nn.Identity)
    loss = through(lambda hidden: F.dropout(hidden + torch.randn_like(hidden), 0.3))
    report = funcgrad.check_compile(model, loss, batch)
    assert (report.verdict, codes(report)) == ("mismatch", ["randomness"])
    assert funcgrad.check_compile(model, loss, batch, allow="randomness").ok
    compiled = full(torch.compile(loss))
    assert funcgrad.compare(model, compiled, compiled, batch).verdict == "identical"


def test_micro_batches_with_dynamic_shapes():
    model, batch, _ = mlp()
    compiled = torch.compile(model, dynamic=True)
    assert funcgrad.compare(compiled, full(), accumulated(), batch).verdict == "rounding"
    assert codes(funcgrad.compare(compiled, full(), accumulated(count=5), batch)) == ["weighting"]
