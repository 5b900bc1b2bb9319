"""A second device in host memory, called "sim". Importing this registers it for the whole process.

It has real values, errors for mixed devices, an autograd worker thread, and PyTorch's fused paths
for dropout, attention and LSTMs. The fused kernels are stand-ins. There is no Philox, cuDNN, NCCL
or stream, so passing here does not show that CUDA works.
"""

import contextlib
import ctypes
import hashlib
import os
import subprocess
import tempfile
import types
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten


def _built():
    root, source = Path(torch.__file__).parent, Path(__file__).with_suffix(".cpp")
    digest = hashlib.sha256(source.read_bytes() + f"{root}{torch.__version__}".encode()).hexdigest()
    folder = Path(__file__).parent / "__pycache__"
    library = folder / f"simulated-{digest[:16]}.so"
    if not library.exists():
        folder.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            out = Path(scratch) / library.name
            flags = ["-std=c++20", "-O0", "-shared", "-fPIC", f"-I{root}/include"]
            links = [f"-L{root}/lib", "-lc10", "-ltorch_cpu", f"-Wl,-rpath,{root}/lib"]
            subprocess.run([os.getenv("CXX", "c++"), *flags, source, *links, "-o", out], check=True)
            out.replace(library)
    return str(library)


_library = ctypes.CDLL(_built())
no_float64 = ctypes.c_bool.in_dll(_library, "no_float64")
synchronisations = ctypes.c_int64.in_dll(_library, "synchronisations")
"""Counts what would make a GPU's host wait: blocking copies either way, `.item()` and the like."""
settings = types.SimpleNamespace(tf32_convolutions=False, tf32_products=False, half_sums=False)

torch.utils.rename_privateuse1_backend("sim")
_module = types.ModuleType("torch.sim")
vars(_module).update(
    is_available=lambda: True,
    is_initialized=lambda: True,
    device_count=lambda: 1,
    current_device=lambda: 0,
    device=lambda device: contextlib.nullcontext(),
    manual_seed_all=lambda seed: None,
    get_rng_state=lambda device=None: torch.get_rng_state(),
    set_rng_state=lambda state, device=None: torch.set_rng_state(state),
    get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
    _is_in_bad_fork=lambda: False,
    _initialized=True,
)
torch._register_device_module("sim", _module)
_kernels, _fallbacks = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")


def kernel(name, library=_kernels):
    """Registers a function of CPU tensors as the device's kernel."""

    def register(function):
        def run(*args, **kwargs):
            count = synchronisations.value
            with torch._C.DisableTorchFunction():
                result = function(*tree_map_only(Tensor, Tensor.cpu, args), **kwargs)
                result = tree_map_only(Tensor, lambda tensor: tensor.to("sim"), result)
            synchronisations.value = count
            return result

        library.impl(name, run, "PrivateUse1")
        return function

    return register


@contextlib.contextmanager
def planted(name, function):
    with torch.library._scoped_library("aten", "IMPL") as library:
        kernel(name, library)(function)
        yield


def _autocast(op, dtype, *args, **kwargs):
    target = dtype or torch.get_autocast_dtype("sim")

    def cast(tensor):
        eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
        return tensor.to(target) if eligible else tensor

    key = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)
    with torch._C._ExcludeDispatchKeyGuard(key):
        return op(*tree_map_only(Tensor, cast, args), **kwargs)


_fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
for _names, _dtype in (
    (("linear", "matmul", "conv2d", "scaled_dot_product_attention"), None),
    (("layer_norm", "mse_loss", "nll_loss"), torch.float32),
):
    for _name in _names:
        _cast = partial(_autocast, getattr(aten, _name).default, _dtype)
        _kernels.impl(_name, _cast, "AutocastPrivateUse1")


def _tf32(tensor, enabled):
    if not enabled or tensor.dtype != torch.float32:
        return tensor
    return ((tensor.contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


@kernel("convolution_overrideable")
def _convolution(x, weight, *rest):
    return aten.convolution(*(_tf32(t, settings.tf32_convolutions) for t in (x, weight)), *rest)


@kernel("convolution_backward_overrideable")
def _convolution_backward(grad, x, weight, *rest):
    operands = (_tf32(t, settings.tf32_convolutions) for t in (grad, x, weight))
    grads = aten.convolution_backward(*operands, None, *rest[:-1], [True, True, False])
    return *grads[:2], grad.sum([0, *range(2, grad.ndim)])


@kernel("mm")
def _mm(a, b):
    a, b = (_tf32(t, settings.tf32_products) for t in (a, b))
    if settings.half_sums and a.dtype.itemsize == 2:  # Split-K, with the parts added in half.
        return sum(x @ y for x, y in zip(a.chunk(8, 1), b.chunk(8, 0), strict=True))
    return a @ b


@kernel("addmm")
def _addmm(bias, a, b, *, beta=1, alpha=1):
    return alpha * _mm(a, b) + beta * bias


def _mask(shape, p, seed):
    """It never leaves the kernel."""
    generator = torch.Generator().manual_seed(int(seed))
    return (torch.rand(shape, generator=generator, dtype=torch.float32) >= p).float() / (1 - p)


def _scores(q, k, bias, causal, scale):
    scores = q.float() @ k.float().mT * scale + (0 if bias is None else bias.float())
    future = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
    return scores.masked_fill(future, -torch.inf) if causal else scores


@kernel("_scaled_dot_product_efficient_attention")
def _attention(q, k, v, bias, _, p=0.0, causal=False, *, scale=None):
    seed = torch.randint(2**40, ()) if p else torch.tensor(0)
    scores = _scores(q, k, bias, causal, scale or q.shape[-1] ** -0.5)
    out = (scores.softmax(-1).nan_to_num() * _mask(scores.shape, p, seed)) @ v.float()
    padded = torch.nn.functional.pad(scores.logsumexp(-1), (0, -q.shape[-2] % 32), value=torch.inf)
    return out.to(q.dtype), padded, seed, torch.tensor(0)


@kernel("_scaled_dot_product_efficient_attention_backward")
def _attention_backward(
    grad, q, k, v, bias, out, lse, seed, _, p, wanted, causal=False, *, scale=None
):
    scale = scale or q.shape[-1] ** -0.5
    weights = _scores(q, k, bias, causal, scale).softmax(-1).nan_to_num()
    mask, grad = _mask(weights.shape, p, seed), grad.float()
    to_weights = grad @ v.float().mT * mask
    to_scores = weights * (to_weights - (to_weights * weights).sum(-1, keepdim=True))
    to_q, to_k = to_scores @ k.float() * scale, to_scores.mT @ q.float() * scale
    grads = [g.to(q.dtype) for g in (to_q, to_k, (weights * mask).mT @ grad, to_scores)]
    return *grads[:3], grads[3] if wanted[3] else None


@kernel("_thnn_fused_lstm_cell")
def _lstm_cell(from_input, from_state, cell, input_bias=None, state_bias=None):
    gates = from_input + from_state + (0 if input_bias is None else input_bias + state_bias)
    i, f, c, o = gates.chunk(4, 1)
    i, f, c, o = i.sigmoid(), f.sigmoid(), c.tanh(), o.sigmoid()
    cell = f * cell + i * c
    return o * cell.tanh(), cell, torch.cat([i, f, c, o], 1)


@kernel("_thnn_fused_lstm_cell_backward_impl")
def _lstm_cell_backward(to_state, to_cell, before, after, workspace, has_bias):
    (i, f, c, o), t = workspace.chunk(4, 1), after.tanh()
    to_state = torch.zeros_like(after) if to_state is None else to_state
    d = to_state * o * (1 - t * t) + (0 if to_cell is None else to_cell)
    parts = d * c * i * (1 - i), d * before * f * (1 - f), d * i * (1 - c * c)
    gates = torch.cat([*parts, to_state * t * o * (1 - o)], 1)
    return gates, d * f, gates.sum(0) if has_bias else None


def _layers(x, weights, masks):
    """One time step of stacked tanh layers, from a state of zeros."""
    for weight, mask in zip(weights, masks, strict=True):
        x = ((x * mask) @ weight.T).tanh()
    return x


@kernel("_cudnn_rnn")
def _rnn(x, weights, stride, buffer, hx, cx, mode, size, proj, layers, first, p, train, *_):
    """As in cuDNN, the masks go into a reserve whose layout depends on the dtype."""
    masks = _mask((layers, *x.shape), p * train, torch.randint(2**40, ()) if p * train else 0)
    masks = masks.to(x.dtype)
    out = _layers(x, weights, masks)
    return out, hx, x.new_empty(0), masks.flatten().view(torch.uint8), x.new_empty(0)


@kernel("_cudnn_rnn_backward")
def _rnn_backward(x, weights, stride, buffer, hx, cx, out, grad, *rest):
    masks = rest[-2].view(x.dtype).view(len(weights), *x.shape)
    grads = []
    for depth in reversed(range(len(weights))):
        given = _layers(x, weights[:depth], masks[:depth]) * masks[depth]
        grad = grad * (1 - (given @ weights[depth].T).tanh() ** 2)
        grads.insert(0, grad.flatten(0, 1).T @ given.flatten(0, 1))
        grad = grad @ weights[depth] * masks[depth]
    return grad, torch.zeros_like(hx), None, grads
