import pytest
import torch
from torch import nn

import funcgrad
from tests.oracle import backward_rows, unchanged
from tests.zoo import ZOO, Net, chain, pair, with_autocast

HIDING = ["hidden_weight", "bound_hidden_weight", "writes_grad"]


def test_a_cell_called_seven_times():
    def forward(m, x):
        state = None
        for step in x.unbind(1):
            state = m.cell(step, state)
        return state[0]

    model = Net(forward, cell=nn.LSTMCell(3, 4), spare=nn.Linear(1, 1))
    uses = funcgrad.parameter_uses(model, lambda m, x: m(x).sum(), torch.randn(2, 7, 3))
    line = f"test_uses.py:{forward.__code__.co_firstlineno + 3}"
    assert [use.where for use in uses["cell.weight_hh"]] == [
        f"{line} in module 'cell', call {call}" for call in range(1, 8)
    ]
    assert sum(use.share for use in uses["cell.weight_ih"]) == pytest.approx(1)
    assert len(uses["spare.weight"]) == 0
    assert "7 of 7" in str(uses)
    assert "unused" in uses._repr_html_()


def test_each_use_gets_its_own_gradient():
    layer = nn.Linear(2, 1, bias=False)
    uses = funcgrad.parameter_uses(
        layer, lambda m, x: m(x).sum() + 3 * m.weight.sum(), torch.ones(1, 2)
    )
    found = [(use.module, use.grad.tolist(), use.share) for use in uses["weight"]]
    assert found == [("", [[1, 1]], 0.25), (None, [[3, 3]], 0.75)]


@pytest.mark.parametrize("name", HIDING)
def test_a_function_that_hides_a_use_is_refused(name):
    model, x = ZOO[name].build()
    with unchanged(model, x), pytest.raises(ValueError, match="hides"):
        funcgrad.parameter_uses(model, lambda m, x: m(x).sum(), x)


def test_autocast_does_not_merge_uses():
    model, x = pair(with_autocast(lambda m, x: chain(m, m.a(x))))
    assert len(funcgrad.parameter_uses(model, lambda m, x: m(x).sum(), x)["a.weight"]) == 2


@pytest.mark.filterwarnings("ignore:.*(weight_norm|torch.jit|None of the inputs)")
@pytest.mark.parametrize(
    "name",
    sorted(
        set(ZOO) - {"parameter_hook", "hook_and_reentrant", "python_random", "side_exit", *HIDING}
    ),
)
def test_uses_add_up_to_the_joint_gradient(name):
    model, x = ZOO[name].build()
    with unchanged(model, x):
        uses = funcgrad.parameter_uses(model, lambda m, x: m(x).sin().sum(), x)
    joint = backward_rows(model, [lambda: model(x).sin().sum()])
    for key, (whole,) in joint.items():
        parts = [torch.zeros_like(whole), *(use.grad for use in uses[key])]
        size = max(float(part.abs().max()) for part in parts)
        torch.testing.assert_close(sum(parts), whole, rtol=0, atol=len(parts) * 2.0**-22 * size)
