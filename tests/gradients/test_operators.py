"""One pass differentiates PyTorch's batching rules. Each must have its op's own derivative."""

import itertools
import subprocess
import sys
import warnings
from functools import partial

import pytest
import torch
from torch import nn

import funcgrad
from funcgrad.inputs.batch import map_tensors, tensors_in


def loss_fn(op, example, differentiated, model, x):
    """The inputs that `differentiated` selects depend on the parameter and on the sample."""
    positions, scale = itertools.count(), model["scale"] * x[0]

    def prepare(tensor):
        chosen = tensor.requires_grad and differentiated(next(positions))
        return tensor.detach() * scale if chosen else tensor.detach().clone()

    first, args, kwargs = map_tensors(prepare, (example.input, example.args, example.kwargs))
    outputs = tensors_in(op.op(first, *args, **kwargs))
    real = [out.abs() if out.is_complex() else out for out in outputs]
    return scale + sum(out.sin().sum() for out in real if out.dtype == torch.float64)


def sweep():
    from torch.testing._internal.common_methods_invocations import op_db

    model = nn.ParameterDict({"scale": torch.ones((), dtype=torch.float64)})
    x, wrong, count = torch.tensor([1.0, 0.97], dtype=torch.float64), set(), 0
    choices = [lambda i: True, lambda i: i == 0, lambda i: i > 0]
    for op in op_db:
        differentiable = torch.float64 in op.supported_backward_dtypes("cpu")
        if not (op.supports_autograd and differentiable) or "as_strided" in op.name:
            continue
        examples = op.sample_inputs("cpu", torch.float64, requires_grad=True)
        for example in itertools.islice(examples, 0, 18, 3):
            inputs = tensors_in((example.input, example.args, example.kwargs))
            several = sum(tensor.requires_grad for tensor in inputs) > 1
            for differentiated in choices if several else choices[:1]:
                loss = partial(loss_fn, op, example, differentiated)
                rows = partial(funcgrad.per_sample_grads, nn.ParameterDict(model), loss, x)
                try:
                    expected = rows(engine="loop")["scale"]
                except (RuntimeError, TypeError):  # PyTorch itself refuses.
                    continue
                grads = rows()
                count += grads.engine.one_pass
                if not torch.allclose(grads["scale"], expected, 1e-6, 1e-8, equal_nan=True):
                    wrong.add(op.name)
    assert not wrong, wrong
    assert count > 1000, count


@pytest.mark.slow
def test_every_operator_of_pytorchs_own_tests():
    """In a process of its own, since importing their list freezes PyTorch's global flags."""
    pytest.importorskip("expecttest")
    done = subprocess.run([sys.executable, __file__], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-5000:]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    sweep()
