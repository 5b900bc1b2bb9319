"""The installed PyTorch has every private name that funcgrad uses, and all are in the registry."""

import ast
import inspect
import pkgutil
from importlib import import_module
from pathlib import Path

import pytest
import torch
from torch import nn

import funcgrad.pytorch
from funcgrad.pytorch import registry
from funcgrad.pytorch.modules import BatchNorm

for module in pkgutil.iter_modules(funcgrad.pytorch.__path__):
    import_module(f"funcgrad.pytorch.{module.name}")

PACKAGE = Path(funcgrad.__file__).parent
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # From PyTorch's imports.


def required(entries):
    return [entry for entry in entries if not entry.optional]


@pytest.mark.parametrize("name", required(registry.NAMES), ids=lambda name: name.paths[0])
def test_pytorch_has_the_name(name):
    assert name.exists, f"torch {torch.__version__} has broken {name.needed_for}"


def attributes_of(kind):
    """Those of the class, and those that its source gives to instances."""
    found = set(dir(kind))
    for base in kind.__mro__:
        try:
            tree = ast.parse(inspect.getsource(base))
        except (OSError, TypeError, SyntaxError):  # It is written in C++.
            continue
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                found.add(node.attr)
            elif isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
                found.add(node.target.id)
    return found


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x


EXAMPLES = {
    "torch.nn.Module": nn.Module,
    "torch.autograd.function.BackwardCFunction": lambda: (
        Double.apply(torch.ones(1, requires_grad=True)).grad_fn
    ),
}


@pytest.mark.parametrize("attribute", required(registry.ATTRIBUTES), ids=lambda a: a.path)
def test_pytorch_has_the_attribute(attribute):
    owner = attribute.path.rpartition(".")[0]
    if owner in EXAMPLES:
        assert hasattr(EXAMPLES[owner](), attribute.name)
    else:
        assert attribute.name in attributes_of(registry.resolve(owner))


def test_batch_norm_is_the_base_of_its_kinds_alone():
    kinds = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm
    assert all(issubclass(kind, BatchNorm) for kind in kinds)
    assert not issubclass(nn.InstanceNorm1d, BatchNorm)


def dotted_names(node):
    """What code imports, or reaches by a chain of attributes, when it runs."""
    if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
        children = node.orelse
    else:
        children = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    elif isinstance(node, ast.Attribute):
        yield ast.unparse(node).partition("(")[0]
    for child in children:
        yield from dotted_names(child)


def is_private(name):
    root, *parts = name.split(".")
    hidden = any(part.startswith("_") and not part.endswith("__") for part in parts)
    return root == "functorch" or (hidden and root in ("torch", "nn", "dist", "F", "Tensor"))


def test_no_private_name_goes_past_the_registry():
    found = {
        (path.name, name)
        for path in PACKAGE.rglob("*.py")
        for name in dotted_names(ast.parse(path.read_text()))
        if is_private(name)
    }
    assert found == set()
