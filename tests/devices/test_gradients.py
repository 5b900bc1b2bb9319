"""Rows, sums and influence with the device's own kernels."""

import copy
from fractions import Fraction

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import funcgrad
from tests.devices.models import convolutional, encoder, mlp, placed, under_autocast
from tests.oracle import backward_rows, flat
from tests.routes import mean_loss
from tests.zoo import Net

pytestmark = [
    pytest.mark.usefixtures("real"),
    pytest.mark.filterwarnings("ignore::funcgrad.FallbackWarning"),
]


def evaluated(device):
    model, batch = convolutional(device)
    return model.eval(), batch


def recurrent(kind):
    def build(device):
        model = Net(lambda m, x: m.rnn(x)[0][:, -1], rnn=kind(6, 4, 2, batch_first=True))
        return placed(device, (model, (torch.randn(6, 5, 6), torch.randint(4, (6,)))))

    return build


def causal(device):
    def forward(m, ids):
        q, k, v = m.qkv(m.norm(m.embed(ids))).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return F.linear(mixed.transpose(1, 2).flatten(2).mean(1), m.embed.weight)

    parts = {"embed": nn.Embedding(9, 64), "norm": nn.RMSNorm(64), "qkv": nn.Linear(64, 192)}
    batch = torch.randint(9, (6, 16)), torch.randint(9, (6,))
    return placed(device, (Net(forward, **parts), batch))


MODELS = {
    "mlp": mlp,
    "cnn": evaluated,
    "encoder": lambda device: encoder(device, 0.0),
    "causal": causal,
    "lstm": recurrent(nn.LSTM),
    "gru": recurrent(nn.GRU),
}
UNITS = {"float32": 2.0**-24, "tf32": 2.0**-11, "autocast": 2.0**-8}


def each_loss(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], reduction="none")


@pytest.fixture(params=UNITS)
def precision(request):
    if request.param == "tf32":
        request.getfixturevalue("tf32")
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=request.param == "tf32"):
        yield request.param


@pytest.mark.parametrize("function", [funcgrad.per_sample_grads, funcgrad.per_loss_grads])
@pytest.mark.parametrize("name", MODELS)
def test_rows_are_as_exact_as_those_of_a_loop(device, name, function, precision):
    model, batch = MODELS[name](device)
    loss = under_autocast(each_loss, device) if precision == "autocast" else each_loss
    grads = function(model, loss, batch)
    print(grads.engine)
    loop = flat(backward_rows(model, [lambda t=t: t for t in loss(model, batch)])).cpu()
    wide = copy.deepcopy(model).cpu().double()
    x, y = (tensor.cpu() for tensor in batch)
    losses = each_loss(wide, (x.double() if x.is_floating_point() else x, y))
    exact = flat(backward_rows(wide, [lambda t=t: t for t in losses]))
    # The loop's own error is one draw of the rounding, so another may be a few times as large.
    slack = 4 * max((loop - exact).norm() / exact.norm(), UNITS[precision])
    norms = exact.norm(dim=1)
    clipped = flat({k: g[None] for k, g in grads.clipped_sum(0.1).items()})[0]
    for found, wanted in [
        (flat(grads.dense()), exact),
        (grads.norms(), norms),
        (grads.gram(), exact @ exact.T),
        (clipped, (0.1 / norms).clamp(max=1) @ exact),
    ]:
        assert found.device.type == device.type
        assert (found.cpu() - wanted).norm() <= 2 * slack * wanted.norm()


@pytest.mark.parametrize("name", MODELS)
def test_a_sum_over_samples_is_rounding(device, name, precision):
    model, batch = MODELS[name](device)
    loss = under_autocast(each_loss, device) if precision == "autocast" else each_loss
    report = funcgrad.check_sum(model, loss, batch, over="samples")
    assert report.ok, report


def test_each_sample_has_its_own_dropout_mask(device):
    model, (x, y) = encoder(device, 0.5)
    copies = x[:1].repeat(6, 1, 1), y[:1].repeat(6)
    assert len(funcgrad.per_sample_grads(model, mean_loss, copies).norms().unique()) == 6


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("method", ["naive", "pairwise", "kahan", "neumaier", "exact"])
def test_sums_are_those_of_the_cpu(device, method, dtype):
    terms = (torch.randn(37, 50) * 10 ** torch.randn(37, 50).clamp(-2, 2)).to(dtype)
    found = funcgrad.reduce_sum(terms.to(device), method=method)
    assert found.device.type == device.type
    assert torch.equal(found.cpu(), funcgrad.reduce_sum(terms, method=method))
    if method == "exact" and dtype == torch.float64:
        assert found.tolist() == [float(sum(map(Fraction, own))) for own in terms.T.tolist()]


@pytest.mark.parametrize("method", ["naive", "pairwise", "kahan", "neumaier", "exact"])
def test_an_accumulator(device, method):
    model, (x, y) = mlp(device)
    losses = [lambda i=i: mean_loss(model, (x[i : i + 3], y[i : i + 3])) for i in range(0, 12, 3)]
    rows = backward_rows(model, losses)
    accumulator = funcgrad.Accumulator(model, method=method)
    for loss in losses:
        loss().backward()
        accumulator.add()
    accumulator.finish()
    for name, parameter in model.named_parameters():
        bound = 4 * 2.0**-24 * rows[name].abs().sum(0)
        assert ((parameter.grad - rows[name].double().sum(0)).abs() <= bound).all()


@pytest.mark.parametrize("name", ["mlp", "cnn", "causal", "lstm"])
def test_scan_and_influence_of_a_loader_on_the_host(device, name):
    model, batch = MODELS[name](torch.device("cpu"))
    model, batch = model.double(), [t.double() if t.is_floating_point() else t for t in batch]
    loader = DataLoader(TensorDataset(*batch), 4)

    def loss(model, batch):  # Without labels to draw, which each device would do differently.
        return (model(batch[0]).sin().sum(1) - batch[1]).abs().pow(3).mean()

    def results():
        queries = [tensor[:2] for tensor in batch]
        scores = funcgrad.influence(model, loss, loader, queries, progress=False).scores
        return funcgrad.scan(model, loss, loader, progress=False).norms.cpu(), scores.cpu()

    expected = results()
    model.to(device)
    for found, wanted in zip(results(), expected, strict=True):
        assert (found - wanted).norm() <= 1e-6 * wanted.norm()


def test_influence_draws_labels_on_the_device(device):
    model, batch = causal(device)
    found = funcgrad.influence(model, mean_loss, [batch], batch, progress=False)
    assert found.labels == "drawn"
    assert (found.scores.diagonal() > 0).all()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*(TensorFloat32|torch.jit.script_method)")
@pytest.mark.parametrize("name", ["cnn", "causal"])
def test_compiled_kernels_are_rounding(device, name):
    model, batch = MODELS[name](device)
    report = funcgrad.check_compile(model, under_autocast(mean_loss, device), batch)
    print(report)
    assert report.ok, report
