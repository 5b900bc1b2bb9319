"""A sample's result depends on the other samples, and the routes group them differently."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from funcgrad.causes.inquiry import Inquiry
from funcgrad.causes.module_log import observing
from funcgrad.judge.trial import Trial
from funcgrad.report.data import Cause
from funcgrad.state.batch import count_samples, map_tensors, take, tensors_in
from funcgrad.state.private import BatchNorm


class _FirstCall:
    """Each module's input and output at its first call, and the output's first gradient."""

    def __init__(self, trial: Trial, side: int, dtype: torch.dtype | None) -> None:
        self.inputs: dict[str, Tensor] = {}
        self.outputs: dict[str, Tensor] = {}
        self.grads: dict[str, Tensor] = {}
        self._model = trial.model
        trial.run(side, dtype, self._watch)

    def _watch(self) -> AbstractContextManager[None]:
        self.inputs, self.outputs, self.grads = {}, {}, {}
        return observing(self._model, partial(_keep, self.inputs), self._after)

    def _after(self, label: str, out: Tensor) -> None:
        if label not in self.outputs and out.requires_grad:
            out.register_hook(partial(_keep, self.grads, label))
        _keep(self.outputs, label, out)


def _keep(store: dict[str, Tensor], label: str, tensor: Tensor | None) -> None:
    if label not in store and tensor is not None:
        store[label] = tensor.detach().clone()


def _spreads(a: Tensor | None, b: Tensor | None, n: int, tolerance: float) -> bool:
    """Whether changing one of `n` samples changed more than that sample's share of a tensor."""
    if a is None or b is None or a.shape != b.shape or not a.ndim:
        return False
    a, b = (t.abs().double() if t.is_complex() else t.double().nan_to_num(0, 0, 0) for t in (a, b))
    changed = (a - b).abs() > tolerance * a.abs().max()
    if a.shape[0] == n and n not in a.shape[1:]:
        return int(changed.reshape(n, -1).any(1).sum()) > 1
    return (
        any(size % n == 0 for size in a.shape) and float(changed.double().mean()) > (1 + 1 / n) / 2
    )


def _loss_couples(a: Tensor | None, b: Tensor | None, n: int, tolerance: float) -> bool:
    """Whether the other samples' gradients changed by more than a shared normalisation."""
    if a is None or b is None or a.shape != b.shape or len(a) != n or n in a.shape[1:-1]:
        return False
    a, b = a[1:].flatten().double(), b[1:].flatten().double()
    return bool(a.any()) and float((b - a * (a @ b) / (a @ a)).norm()) > 100 * tolerance * float(
        b.norm()
    )


@contextmanager
def _running_statistics(model: nn.Module) -> Iterator[None]:
    def to_eval(module: nn.Module, _: object) -> None:
        module.training = False

    # Hooks, since a route may call model.train(). The run's sandbox removes them.
    for module in model.modules():
        if isinstance(module, BatchNorm):
            module.register_forward_pre_hook(to_eval)
    yield


def sample_coupling(inquiry: Inquiry) -> tuple[list[Cause], Inquiry | None]:
    """The cause, and the inquiry with the coupling removed where that can be done."""
    trial, traces = inquiry.trial, inquiry.traces
    sizes = [trace.modules.group_sizes or [0] for trace in traces]
    regrouped = sizes[0] != sizes[1] or len(sizes[0]) > 1
    if inquiry.losses_agree or not (regrouped or len(traces[0].passes) != len(traces[1].passes)):
        return [], None
    side = int(sizes[1][0] > sizes[0][0])
    group, n = sizes[side][0], count_samples(trial.batch)
    if min(group, n) < 2:
        return [], None
    before, tolerance = _FirstCall(trial, side, inquiry.dtype), inquiry.tolerance
    where = ""
    for donor in range(n - 1, 0, -max(1, n // 5)):  # Some may be too like sample 0 to tell.
        swapped = take(trial.batch, n, [donor, *range(1, n)])
        if regrouped and not where:
            after = _FirstCall(replace(trial, batch=swapped), side, inquiry.dtype)
            where = _first_coupled(before, after, group, tolerance)
        if not where:
            # Other labels or masks would move the loss's normalisers, so those stay.
            both = enumerate(zip(tensors_in(swapped), tensors_in(trial.batch), strict=True))
            inputs = (new if not i or _is_measured(new) else old for i, (new, old) in both)
            batch = map_tensors(partial(next, inputs), trial.batch)
            after = _FirstCall(replace(trial, batch=batch), side, inquiry.dtype)
            pairs = [(g, after.grads.get(label)) for label, g in before.grads.items()]
            where = (
                "the loss" if any(_loss_couples(*pair, group, tolerance) for pair in pairs) else ""
            )
    if not where:
        return [], None
    message = (
        f"in {where}, a sample's result depends on the other samples, and the routes group "
        "them differently."
    )
    remedy = (
        "Compute this step on the whole batch in both routes, for example by gathering its inputs."
    )
    rest = None
    if any(isinstance(m, BatchNorm) and type(m).__name__ in where for m in trial.model.modules()):
        remedy = (
            "Use GroupNorm or LayerNorm, or put BatchNorm in eval mode; across processes, use "
            "SyncBatchNorm. No weighting makes the statistics of parts equal those of the whole."
        )
        rest = inquiry.under(partial(_running_statistics, trial.model))
        if any(isinstance(m, BatchNorm) and m.running_mean is None for m in trial.model.modules()):
            rest = None
        else:
            message += (
                f" With running statistics, {'a gap remains' if rest.open else 'the routes agree'}."
            )
    return [Cause("sample_coupling", where, message, remedy)], rest


def _is_measured(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and bool(tensor.frac().any())


def _first_coupled(a: _FirstCall, b: _FirstCall, n: int, tolerance: float) -> str:
    for label, output in a.outputs.items():
        if _spreads(output, b.outputs.get(label), n, tolerance):
            before = _spreads(a.inputs.get(label), b.inputs.get(label), n, tolerance)
            return f"the code just before {label}" if before else label
    return ""
