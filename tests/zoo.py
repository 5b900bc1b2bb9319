"""Small models chosen to be awkward, with the engine that each should get."""

import random
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.autograd.function import once_differentiable
from torch.nn.utils import parametrizations, rnn
from torch.utils.checkpoint import checkpoint

N = 5


@dataclass
class Animal:
    build: Callable
    """Returns a model and an input. `model(input)` has the samples along dim 0."""
    per_sample: str = "vmap"
    per_loss: str = "vmap"
    dtype: torch.dtype = torch.float64
    unit: float = 2.0**-53


ZOO = {}


def animal(*engines, **options):
    def register(build):
        ZOO[build.__name__] = Animal(build, *engines, **options)
        return build

    return register


def add(name, module, data, *engines, **options):
    ZOO[name] = Animal(lambda: (module(), data()), *engines, **options)


class Net(nn.Module):
    """A model from a forward function and its parts."""

    def __init__(self, forward, **parts):
        super().__init__()
        self.function = forward
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def normal(*shape):
    return lambda: torch.randn(N, *shape)


def tokens():
    return torch.randint(6, (N, 4))


def weight(*shape):
    return nn.Parameter(torch.randn(shape))


def pair(forward, width=12, **parts):
    """Two layers, `a` and `b`, wide enough that their rows are held as factors."""
    model = Net(forward, a=nn.Linear(width, width), b=nn.Linear(width, width), **parts)
    return model, torch.randn(N, width)


def add_pair(name, forward, *engines, **options):
    ZOO[name] = Animal(lambda: pair(forward), *engines, **options)


def chain(m, x):
    return m.b(m.a(x).tanh())


# Products.
add_pair("mlp", chain)
add_pair("called_twice", lambda m, x: m.a(m.a(x).tanh()) + m.b(x))
add_pair("unused", lambda m, x: m.a(x))
add_pair("dead_branch", lambda m, x: (m.b(x), m.a(x))[1])
add_pair("weight_outside_module", lambda m, x: chain(m, x) * m.a.weight.sum())
add_pair("transposed", lambda m, x: F.linear(m.a(x).tanh(), m.a.weight.t()) @ m.b.weight.T)
add_pair("weight_on_the_left", lambda m, x: (m.a.weight @ m.b(x).T).T)
add_pair("weight_times_weight", lambda m, x: x @ (m.a.weight @ m.b.weight))
add_pair("addmm", lambda m, x: torch.addmm(m.a.bias, x, m.a.weight, beta=2) + m.b(x))
add_pair("addmm_alpha", lambda m, x: torch.addmm(m.a.bias, x, m.b.weight, alpha=3))
add_pair("einsum", lambda m, x: torch.einsum("ni,oi->no", m.b(x), m.a.weight))
add_pair("shared_input", lambda m, x: m.a(m.b.bias) * x)
add_pair("under_no_grad", lambda m, x: chain(m, x) - torch.no_grad()(m.a)(x))
add_pair(
    "reads_parameters", lambda m, x: chain(m, x) + sum(p.square().sum() for p in m.parameters())
)
add_pair("in_place", lambda m, x: m.b(m.a(x.mul_(2)[:, None]).relu_()).add_(1))
add_pair("nested_transform", lambda m, x: torch.func.grad(lambda z: chain(m, z).square().sum())(x))
add(
    "sequence", lambda: nn.Sequential(nn.Linear(20, 30), nn.GELU(), nn.Linear(30, 2)), normal(3, 20)
)
add("bilinear", lambda: Net(lambda m, x: m.f(x, x), f=nn.Bilinear(3, 3, 2)), normal(3))
add("scalar", lambda: Net(lambda m, x: m.s * x, s=weight()), normal(3))

# Convolutions and norms.
add("conv1d", lambda: nn.Conv1d(8, 8, 3, padding="same", dilation=2), normal(8, 4))
add("conv2d", lambda: nn.Conv2d(8, 12, 3, 2, 1, groups=2, padding_mode="reflect"), normal(8, 4, 3))
add("conv3d", lambda: nn.Conv3d(4, 6, 2, padding=1, padding_mode="circular"), normal(4, 2, 2, 2))
add("depthwise", lambda: nn.Conv2d(4, 8, 3, groups=4), normal(4, 6, 6))
add("conv_transpose", lambda: nn.ConvTranspose2d(2, 3, 3, 2), normal(2, 3, 3))
for name, norm in {
    "layer_norm": lambda: nn.LayerNorm(4),
    "rms_norm": lambda: nn.RMSNorm(4),
    "group_norm": lambda: nn.GroupNorm(2, 4),
    "instance_norm": lambda: nn.InstanceNorm1d(4, affine=True, track_running_stats=True),
    "batch_norm_eval": lambda: nn.BatchNorm1d(4).eval(),
    "prelu": lambda: nn.PReLU(4),
}.items():
    add(name, lambda norm=norm: nn.Sequential(nn.Conv1d(2, 4, 1), norm()), normal(2, 4))
add("batch_norm", lambda: nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)), normal(3), "refused")

# Embeddings.
add("embedding", lambda: nn.Embedding(30, 4), tokens)
add("padding_idx", lambda: nn.Embedding(30, 4, padding_idx=2), tokens)
add("sparse", lambda: nn.Embedding(30, 4, sparse=True), tokens)
add("scale_grad_by_freq", lambda: nn.Embedding(30, 4, scale_grad_by_freq=True), tokens)
add("max_norm", lambda: nn.Embedding(30, 4, max_norm=1.0), tokens, "loop", "batched")
add("embedding_bag", lambda: nn.EmbeddingBag(30, 4, mode="mean", padding_idx=1), tokens)
add("embedding_bag_max", lambda: nn.EmbeddingBag(30, 4, mode="max"), tokens)


@animal()
def tied_embedding():
    def forward(m, x):
        return m.head((m.words(x) + m.places(torch.arange(x.shape[1]))).tanh())

    model = Net(forward, words=nn.Embedding(60, 40, 0), places=nn.Embedding(9, 40))
    model.head = nn.Linear(40, 60, bias=False)
    model.head.weight = model.words.weight
    return model, tokens()


# Recurrent layers and attention.
for layer in (nn.LSTM, nn.GRU, nn.RNN):
    for dtype, unit in ((torch.float64, 2.0**-53), (torch.float32, 2.0**-24)):
        add(
            f"{layer.__name__}_{dtype.itemsize}",
            lambda layer=layer: Net(
                lambda m, x: m.f(x)[0], f=layer(3, 4, 2, batch_first=True, bidirectional=True)
            ),
            normal(4, 3),
            dtype=dtype,
            unit=unit,
        )
add("lstm_cell", lambda: Net(lambda m, x: m.f(x, m.f(x))[0], f=nn.LSTMCell(3, 4)), normal(3))
add("gru_cell", lambda: Net(lambda m, x: m.f(x, m.f(x)), f=nn.GRUCell(3, 4)), normal(3))
add("rnn_cell", lambda: nn.RNNCell(3, 4), normal(3))


@animal("loop", "batched")
def packed():
    def forward(m, x):
        lengths = 1 + (x[:, :3, 0] > 0).sum(1)
        return m.f(rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=False))[1][0][0]

    return Net(forward, f=nn.LSTM(3, 4)), torch.randn(N, 4, 3)


def encoder():
    layer = nn.TransformerEncoderLayer(16, 2, 24, dropout=0.0, batch_first=True)
    return nn.TransformerEncoder(layer, 2)


add("encoder", encoder, normal(3, 16))
add("encoder_eval", lambda: encoder().eval(), normal(3, 16), dtype=torch.float32, unit=2.0**-24)
add(
    "cross_attention",
    lambda: Net(
        lambda m, x: m.f(x, x.sin(), x.cos())[0], f=nn.MultiheadAttention(8, 2, batch_first=True)
    ),
    normal(3, 8),
)


def attention(m, x):
    heads = (t.view(-1, 2, 3, 2) for t in (m.a(x), m.b(x), x))
    return F.scaled_dot_product_attention(*heads, is_causal=True)


add_pair("sdpa", attention)


# Sharing, parametrizations and state.
@animal()
def registered_twice():
    layer = nn.Linear(12, 12)
    return nn.Sequential(layer, nn.Tanh(), layer), torch.randn(N, 12)


@animal()
def frozen():
    model, x = pair(chain)
    model.a.requires_grad_(False)
    return model, x


@animal()
def weight_in_a_list():
    model, x = pair(lambda m, x: m.b(x @ m.held[0]))
    model.held = [model.a.weight]
    return model, x


@animal("loop", "batched")
def cached_from_a_parameter():
    model, x = pair(lambda m, x: m.b(x @ m.cached))
    model.cached = model.a.weight * 2
    return model, x


@animal("loop", "batched")
def clamps_its_weight():
    def forward(m, x):
        m.a.weight.data.clamp_(-0.1, 0.1)
        return chain(m, x)

    return pair(forward)


@animal()
def keeps_activations():
    def forward(m, x):
        m.last = m.a(x)
        m.history.append(m.last)
        m.calls += 1
        return m.b(m.last)

    model, x = pair(forward, history=[])
    model.register_buffer("calls", torch.zeros(()))
    return model, x


add("weight_norm", lambda: parametrizations.weight_norm(nn.Linear(3, 4)), normal(3))
add("old_weight_norm", lambda: nn.utils.weight_norm(nn.Linear(3, 4)), normal(3))
add("spectral_norm", lambda: parametrizations.spectral_norm(nn.Linear(3, 4)), normal(3))
add("old_spectral_norm", lambda: nn.utils.spectral_norm(nn.Linear(3, 4)), normal(3))
add("orthogonal", lambda: parametrizations.orthogonal(nn.Linear(4, 4)), normal(4))
add("compiled", lambda: torch.compile(nn.Linear(3, 4), backend="eager"), normal(3))
if hasattr(torch.jit, "script"):  # It is gone from torch 2.16.
    add("scripted", lambda: torch.jit.script(nn.Linear(3, 4)), normal(3), "loop", "batched")
add(
    "complex",
    lambda: Net(
        lambda m, x: m.f(x.double() * (1 + 2j)).abs(), f=nn.Linear(3, 4, dtype=torch.complex128)
    ),
    normal(3),
)


# Hooks.
@animal()
def parameter_hook():
    model, x = pair(chain)
    model.a.weight.register_hook(lambda g: g.clamp(-0.05, 0.05))
    return model, x


@animal()
def forward_hook():
    model, x = pair(chain)
    model.a.register_forward_hook(lambda module, args, out: out * 3)
    return model, x


@animal()
def activation_hook():
    def forward(m, x):
        h = m.a(x)
        h.register_hook(lambda g: -2 * g)
        return m.b(h)

    return pair(forward)


@animal("loop", "batched")
def backward_hook():
    model, x = pair(chain)
    model.b.register_full_backward_hook(lambda module, g_in, g_out: (g_in[0] * 2,))
    return model, x


def hook_after_use(m, x):
    weight = m.a.weight.T
    out = m.b(x @ weight)
    weight.register_hook(lambda g: 2 * g)
    return out


add_pair("hook_after_use", hook_after_use, "loop")


# Code that looks at its parameters.
@animal()
def inspects_parameters():
    def forward(m, x):
        kept = [p for p in m.parameters() if isinstance(p, nn.Parameter) and p.requires_grad]
        return chain(m, x) * sum(
            p.sum() * getattr(p, "decay", 1) * m.anchors.get(p, 1) for p in kept
        )

    model, x = pair(forward)
    model.a.bias.decay, model.anchors = 0, {model.b.bias: 3}
    return model, x


def tangent(m, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(chain(m, forward_ad.make_dual(x, x.cos()))).tangent


add_pair("forward_mode", tangent)
add_pair(
    "decays_its_weight", lambda m, x: (m.a.weight.data.mul_(0.9), chain(m, x))[1], "loop", "batched"
)
add_pair("one_hot_of_known_size", lambda m, x: chain(m, x) * F.one_hot(x.argmax(1), 12))


# Hand-written backward passes and checkpoints.
class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, g):
        return 3 * g * ctx.saved_tensors[0] ** 2


class OnceCube(Cube):
    backward = staticmethod(once_differentiable(Cube.backward))


class NumpyCube(Cube):
    @staticmethod
    def backward(ctx, g):
        return torch.from_numpy(3 * g.numpy() * ctx.saved_tensors[0].detach().numpy() ** 2)


class NewProduct(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x, w):
        return F.linear(x, w)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, g):
        x, w = ctx.saved_tensors
        return g @ w, 2 * g.T @ x


add_pair("old_function", lambda m, x: m.b(Cube.apply(m.a(x))), "vmap", "batched")
add_pair("once_differentiable", lambda m, x: m.b(OnceCube.apply(m.a(x))), "vmap", "batched")
add_pair("numpy_backward", lambda m, x: m.b(NumpyCube.apply(m.a(x))), "mixed", "loop")
add_pair("new_function", lambda m, x: NewProduct.apply(m.a(x), m.b.weight))
add_pair("checkpoint", lambda m, x: checkpoint(m.b, m.a(x), use_reentrant=False), "vmap", "batched")
add_pair("reentrant", lambda m, x: checkpoint(m.b, m.a(x), use_reentrant=True), "vmap", "loop")


class Kernel(torch.autograd.Function):
    """As a fused kernel does, it reads its arguments' memory. One of them is a weight."""

    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return torch.from_numpy(np.sin(x.detach().numpy() * w.detach().numpy()))

    @staticmethod
    def backward(ctx, g):
        x, w = ctx.saved_tensors
        return g * (x * w).cos() * w, (g * (x * w).cos() * x).sum(0)


class Normalised(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, g):
        return g / (1 + g.norm())


class Recomputed(torch.autograd.Function):
    """A reentrant checkpoint under another name."""

    @staticmethod
    def forward(ctx, layer, x):
        ctx.layer = layer
        ctx.save_for_backward(x)
        return layer(x)

    @staticmethod
    def backward(ctx, g):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            ctx.layer(x).backward(g)
        return None, x.grad


class WritesGrad(torch.autograd.Function):
    """It adds its weight's gradient to `.grad` itself, as fused accumulation does."""

    @staticmethod
    def forward(ctx, x, w):
        ctx.x, ctx.w = x.detach(), w
        return x @ w

    @staticmethod
    def backward(ctx, g):
        ctx.w.grad = ctx.x.T @ g + (0 if ctx.w.grad is None else ctx.w.grad)
        return g @ ctx.w.T, None


@torch.library.custom_op("zoo::square", mutates_args=())
def square(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.detach().numpy() ** 2)


square.register_autograd(
    lambda ctx, g: 2 * g * ctx.saved_tensors[0],
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)
cube, recomputed, kernel = Cube.apply, Recomputed.apply, Kernel.apply


def nested_checkpoints(m, x):
    def inner(h):
        return checkpoint(m.b, h.tanh(), use_reentrant=True), h

    return torch.mul(*checkpoint(inner, m.a(x), use_reentrant=True))


def side_exit(m, x):
    kept = []

    def layer(h):
        kept.append(m.b(h))
        return kept[-1].tanh()

    return checkpoint(layer, m.a(x), use_reentrant=True) + kept[0]


add_pair("bound_apply", lambda m, x: m.b(cube(m.a(x))), "vmap", "batched")
add_pair("kernel", lambda m, x: Kernel.apply(m.a(x), m.b.bias), "mixed", "loop")
add_pair("custom_op", lambda m, x: m.b(square(m.a(x))), "mixed", "batched")
add_pair("not_linear", lambda m, x: m.b(Normalised.apply(m.a(x))), "vmap", "batched")
add_pair("hidden_weight", lambda m, x: m.b(Recomputed.apply(m.b, m.a(x))), "loop", "loop")
add_pair("bound_hidden_weight", lambda m, x: m.b(recomputed(m.b, m.a(x))), "loop", "loop")
add_pair("bound_kernel", lambda m, x: kernel(m.a(x), m.b.bias), "mixed", "loop")
add_pair("writes_grad", lambda m, x: m.b(WritesGrad.apply(m.a(x), m.b.weight)), "loop", "loop")
add_pair("nested_checkpoints", nested_checkpoints, "vmap", "loop")
add_pair("side_exit", side_exit, "loop", "loop")
add_pair(
    "checkpoint_of_data",
    lambda m, x: m.b(checkpoint(m.a, x, use_reentrant=True)),
    "loop",
    "batched",
)
add_pair(
    "input_requires_grad",
    lambda m, x: checkpoint(chain, m, x.clone().requires_grad_(), use_reentrant=True),
    "vmap",
    "loop",
)


@animal("loop", "loop")
def hook_and_reentrant():
    model, x = pair(lambda m, x: checkpoint(m.b, chain(m, x), use_reentrant=True))
    model.b.weight.register_hook(torch.sin)
    return model, x


@animal("loop", "batched")
def gradient_penalty():
    def forward(m, x):
        h = m.a(x)
        return torch.autograd.grad(m.b(h).tanh().sum(), h, create_graph=True)[0]

    return pair(forward)


@animal("loop", "batched")
def input_gradient_penalty():
    def forward(m, x):
        x = x.detach().requires_grad_()
        out = OnceCube.apply(m.b(x)).sum() + chain(m, x).sum()
        return torch.autograd.grad(out, x, create_graph=True, materialize_grads=True)[0]

    return pair(forward)


# Values that steer the code.
def written_into_zeros(m, x):
    out = torch.zeros(len(x), 12)
    out[:] = chain(m, x)
    return out


def caught_error(m, x):
    try:
        scale = x.sum().item()
    except RuntimeError:
        scale = 1.0
    return chain(m, x) * scale


def ctc(m, x):
    scores = chain(m, x).view(-1, 4, 3).log_softmax(-1).transpose(0, 1)
    lengths = torch.full((len(x),), 4)
    return F.ctc_loss(scores, 1 + (x[:, :2] > 0), lengths, lengths // 2, reduction="none")


add_pair("item", lambda m, x: chain(m, x) * x.sum().item(), "loop")
add_pair("branch", lambda m, x: m.a(x) if x.sum() > 0 else m.b(x), "loop")
add_pair("boolean_mask", lambda m, x: m.a(x) * m.b(x)[x > 0].sum(), "loop")
add_pair("one_hot", lambda m, x: chain(m, x)[:, :1] * F.one_hot(x.argmax(1)).sum(1, True), "loop")
add_pair("written_into_zeros", written_into_zeros, "loop")
add_pair("caught_error", caught_error, "loop")
add_pair("ctc", ctc)
add_pair("python_random", lambda m, x: chain(m, x) * random.random(), "loop")
for p in (1.0, 2.0, 3.0):
    add(
        f"cdist_{p:g}",
        lambda p=p: Net(
            lambda m, x: torch.cdist(m.f(x), m.w, p=p), f=nn.Linear(3, 3), w=weight(4, 3)
        ),
        normal(3),
        per_loss="batched",
    )


# Mixtures of experts, and other modules that vmap cannot run.
class Experts(nn.Module):
    def __init__(self, width, stacked):
        super().__init__()
        self.gate = nn.Linear(width, 4)
        layers = [nn.Linear(width, width) for _ in range(4)]
        self.experts = weight(4, width, width) if stacked else nn.ModuleList(layers)

    def forward(self, x):
        tokens = x.reshape(-1, x.shape[-1])
        shares, chosen = self.gate(tokens).softmax(1).topk(2)
        self.balance = shares.reshape(len(x), -1).square().mean(1)
        out = torch.zeros_like(tokens)
        for number in chosen.unique():
            rows, ranks = torch.where(chosen == number)
            expert = self.experts[number]
            h = expert(tokens[rows]) if callable(expert) else F.linear(tokens[rows], expert)
            out.index_add_(0, rows, h.tanh() * shares[rows, ranks, None])
        return out.view_as(x)


def routed(m, x):
    return m.b(m.moe(m.moe(m.a(x)))) + m.moe.balance[:, None, None]


for name, stacked in {"experts": False, "stacked_experts": True}.items():
    ZOO[name] = Animal(
        lambda s=stacked: (pair(routed, 40, moe=Experts(40, s))[0], torch.randn(N, 2, 40)), "mixed"
    )


class Scaled(nn.Linear):
    def __init__(self, keep):
        super().__init__(12, 12)
        self.keep, self.log = keep, []
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x, notes):
        self.keep(self, x.abs().max().item(), notes)
        return super().forward(x)


def noted(m, x):
    notes = []
    h = m.c(m.a(x), notes)
    return m.b(h) * sum([*notes, *m.c.log[-1:], m.c.seen, getattr(m.c, "last", 1)])


for name, (keep, engine) in {
    "item_in_a_module": (lambda *_: None, "mixed"),
    "number_in_an_attribute": (lambda m, size, _: setattr(m, "last", size), "loop"),
    "number_in_a_list": (lambda m, size, _: m.log.append(size), "loop"),
    "number_in_an_argument": (lambda m, size, notes: notes.append(size), "loop"),
    "number_in_a_buffer": (lambda m, size, _: m.seen.fill_(size), "loop"),
}.items():
    ZOO[name] = Animal(lambda keep=keep: pair(noted, c=Scaled(keep)), engine)


# Work that a transform does not see.
def in_thread(function, *args):
    results = []
    thread = threading.Thread(target=lambda: results.append(function(*args)))
    thread.start()
    thread.join()
    return sum(results)


add_pair("thread_layer", lambda m, x: m.b(x) + in_thread(m.a, x), "loop", "batched")
add_pair("thread_weight", lambda m, x: m.b(x @ in_thread(m.a.weight.tanh)), "loop", "batched")
add_pair("thread_activation", lambda m, x: m.b(x + in_thread(m.a(x).tanh)), "loop", "batched")


def written_in_a_thread(m, x):
    scale = torch.zeros(12)
    in_thread(lambda: scale.add_(m.a.bias).sum())
    return m.b(x * scale)


def failure_in_a_pool(m, x):
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(m.a, x)
    return m.b(x if future.exception() else future.result())


@animal("loop", "batched")
def standing_worker():
    """Nothing shows when work is handed over, so its result must give it away."""
    pool = ThreadPool(1)
    model, x = pair(lambda m, x: m.b(x @ pool.apply(m.a.weight.tanh)))
    weakref.finalize(model, pool.close)
    return model, x


add_pair("written_in_a_thread", written_in_a_thread, "loop", "batched")
add_pair("failure_in_a_pool", failure_in_a_pool, "loop", "batched")
add_pair("numpy_constant", lambda m, x: chain(m, x) * torch.from_numpy(np.arange(12.0)))


def own_generator(m, x):
    return chain(m, x) * torch.randn(12, generator=torch.Generator().manual_seed(3))


def seeded_in_a_fork(m, x):
    with torch.random.fork_rng():
        torch.manual_seed(3)
        return chain(m, x) * torch.randn(12)


def seeded_in_backward(m, x):
    h = m.a(x)
    h.register_hook(lambda g: g * torch.rand(12, generator=torch.Generator().manual_seed(3)))
    return m.b(h)


@animal("loop")
def seeded_torchscript():
    noise = torch.jit.CompilationUnit("def noise(x): return torch.rand_like(x)\n").noise

    def forward(m, x):
        with torch.random.fork_rng():
            torch.manual_seed(3)
            return chain(m, x) * noise(x)

    return pair(forward)


add_pair("own_generator", own_generator, "loop")
add_pair("seeded_in_a_fork", seeded_in_a_fork, "loop")
add_pair("seeded_in_backward", seeded_in_backward, "loop", "loop")


def with_autocast(forward):
    return lambda m, x: torch.autocast("cpu", torch.bfloat16)(forward)(m, x).float()


HALF = {"dtype": torch.float32, "unit": 2.0**-8}
add_pair("autocast", with_autocast(chain), **HALF)
ZOO["autocast_layer_norm"] = Animal(
    lambda: pair(with_autocast(lambda m, x: m.b(m.norm(m.a(x)))), norm=nn.LayerNorm(12)),
    "vmap",
    "batched",
    **HALF,
)
add_pair("autocast_sdpa", with_autocast(attention), **HALF)
add_pair("bfloat16", chain, dtype=torch.bfloat16, unit=2.0**-8)
add_pair("float16", chain, dtype=torch.float16, unit=2.0**-11)
