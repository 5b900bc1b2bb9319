"""Each way of doing each job. A contender takes a model and a batch and returns the timed call."""

import copy
from functools import partial

import torch
import torch.nn.functional as F
from torch.func import functional_call, grad, jacrev, vmap

import funcgrad
from benchmarks.hooks import Hooks
from benchmarks.released import released
from benchmarks.workloads import eight_losses, total_loss

MAX_NORM = 1.0


def stacked(model, losses, count):
    params = list(model.parameters())
    rows = [p.new_empty(count, *p.shape) for p in params]
    for i, loss in enumerate(losses):
        for out, part in zip(
            rows, torch.autograd.grad(loss, params, retain_graph=True), strict=True
        ):
            out[i] = part
    return rows


def sample_loop(model, batch):
    x, y = batch
    return lambda: stacked(
        model, (total_loss(model, (a[None], b[None])) for a, b in zip(x, y, strict=True)), len(x)
    )


def stateless(model, loss_fn):
    def loss(params, *batch):
        return loss_fn(lambda x: functional_call(model, params, (x,)), batch)

    return loss, {name: p.detach() for name, p in model.named_parameters()}


def vmap_grad(model, batch):
    loss, params = stateless(model, total_loss)
    each = vmap(grad(loss), (None, 0, 0))
    return lambda: list(each(params, batch[0][:, None], batch[1][:, None]).values())


def taken(model, attribute):
    """The rows that a peer has left on the parameters."""
    rows = [getattr(p, attribute) for p in model.parameters()]
    for p in model.parameters():
        p.grad = None
        setattr(p, attribute, None)
    return rows


def opacus_hooks(model, batch):
    from opacus import GradSampleModule

    wrapped = GradSampleModule(copy.deepcopy(model), loss_reduction="sum")
    return lambda: (total_loss(wrapped, batch).backward(), taken(wrapped, "grad_sample"))[1]


def opacus_ghost(model, batch):
    from opacus.grad_sample import GradSampleModuleFastGradientClipping

    wrapped = GradSampleModuleFastGradientClipping(copy.deepcopy(model), loss_reduction="sum")

    def run():
        total_loss(wrapped, batch).backward()
        norms = wrapped.get_norm_sample()
        wrapped.zero_grad(set_to_none=True)
        return norms

    return run


def opacus_ghost_sum(model, batch):
    """Opacus's two backward passes, without the noise that its optimizer adds."""
    from opacus.grad_sample import GradSampleModuleFastGradientClipping
    from opacus.optimizers import DPOptimizerFastGradientClipping
    from opacus.utils.fast_gradient_clipping_utils import DPLossFastGradientClipping

    options = {"max_grad_norm": MAX_NORM, "loss_reduction": "sum"}
    wrapped = GradSampleModuleFastGradientClipping(copy.deepcopy(model), **options)
    sgd = torch.optim.SGD(wrapped.parameters(), lr=0)
    optimizer = DPOptimizerFastGradientClipping(
        sgd, noise_multiplier=0, expected_batch_size=len(batch[0]), **options
    )
    summed = torch.nn.CrossEntropyLoss(reduction="sum")
    criterion = DPLossFastGradientClipping(wrapped, optimizer, summed, "sum")

    def run():
        criterion(wrapped(batch[0]), batch[1]).backward()
        sums = [p.grad for p in wrapped.parameters()]
        optimizer.zero_grad(set_to_none=True)
        return sums

    return run


def backpack_rows(model, batch):
    from backpack import backpack, extend
    from backpack.extensions import BatchGrad

    extended = extend(copy.deepcopy(model))

    def run():
        loss = F.cross_entropy(extended(batch[0]), batch[1], reduction="sum")
        with backpack(BatchGrad()):
            loss.backward()
        return taken(extended, "grad_batch")

    return run


def torchjd_gram(model, batch):
    from torchjd.autogram import Engine

    model = copy.deepcopy(model)
    engine = Engine(model, batch_dim=0)
    return lambda: engine.compute_gramian(
        F.cross_entropy(model(batch[0]), batch[1], reduction="none")
    )


def by_hand(method, *args):
    return lambda model, batch: partial(method, Hooks(model, total_loss), batch, *args)


def versions(prepare, variant=""):
    """`prepare(package, model, batch)` for the released commit and for today's code."""
    return {
        f"released{variant}": lambda *workload: prepare(released(), *workload),
        f"funcgrad{variant}": partial(prepare, funcgrad),
    }


def per_sample(finish):
    def prepare(package, model, batch):
        return lambda: finish(package.per_sample_grads(model, total_loss, batch))

    return prepare


new_rows = per_sample(lambda grads: list(grads.dense().values()))


def reused_rows(package, model, batch):
    out = package.per_sample_grads(model, total_loss, batch).dense()
    return per_sample(lambda grads: list(grads.dense(out=out).values()))(package, model, batch)


def loss_loop(model, batch):
    return lambda: stacked(model, eight_losses(model, batch), 8)


def loss_jacrev(model, batch):
    loss, params = stateless(model, eight_losses)
    return lambda: list(torch.no_grad()(jacrev(loss))(params, *batch).values())


def torchjd_jac(model, batch):
    from torchjd.autojac import jac

    return lambda: list(jac(eight_losses(model, batch), list(model.parameters())))


def per_loss(package, model, batch):
    return lambda: list(package.per_loss_grads(model, eight_losses, batch).dense().values())


JOBS = {
    "All rows": {
        "loop": sample_loop,
        "vmap(grad)": vmap_grad,
        "Opacus hooks": opacus_hooks,
        "BackPACK": backpack_rows,
        "by hand": by_hand(Hooks.rows),
        **versions(new_rows, ", new memory"),
        **versions(reused_rows, ", reused memory"),
    },
    "Norms": {
        "Opacus ghost clipping": opacus_ghost,
        "by hand": by_hand(Hooks.norms),
        **versions(per_sample(lambda grads: grads.norms())),
    },
    "Clipped sum": {
        "Opacus ghost clipping": opacus_ghost_sum,
        "by hand": by_hand(Hooks.clipped_sum, MAX_NORM),
        **versions(per_sample(lambda grads: list(grads.clipped_sum(MAX_NORM).values()))),
    },
    "Gram matrix": {
        "TorchJD autogram": torchjd_gram,
        **versions(per_sample(lambda grads: grads.gram())),
    },
    "Eight losses": {
        "loop": loss_loop,
        "jacrev": loss_jacrev,
        "TorchJD jac": torchjd_jac,
        **versions(per_loss),
    },
}
