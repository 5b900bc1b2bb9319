"""Looking names up, and the one way to patch."""

import math
from contextlib import ExitStack
from itertools import permutations
from types import SimpleNamespace

import pytest
import torch

from funcgrad.pytorch import registry
from funcgrad.pytorch.registry import TorchAttribute, TorchName, TorchVersionError, patched, wrapped


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch):
    monkeypatch.setattr(registry, "NAMES", [])
    monkeypatch.setattr(registry, "ATTRIBUTES", [])


@pytest.mark.parametrize("path", ["torch._gone", "torch._gone.name", "torch.Tensor._gone.name"])
def test_a_missing_name_says_what_needs_it(path):
    name = TorchName(path, needed_for="a feature")
    assert not name.exists
    with pytest.raises(TorchVersionError, match="for a feature") as raised:
        name()
    assert torch.__version__ in str(raised.value)


def test_the_first_home_that_exists_is_taken():
    assert TorchName("torch._gone", "math.floor", "math.ceil", needed_for="").value is math.floor


def test_a_missing_attribute_is_not_made_by_writing_it():
    instance = SimpleNamespace()
    with pytest.raises(TorchVersionError):
        TorchAttribute("torch.Kind._gone", needed_for="").set(instance, 1)
    assert vars(instance) == {}


def test_patches_leave_each_kind_of_attribute_as_it_was():
    class Base:
        inherited = 1

    class Kind(Base):
        __slots__ = ("slot",)
        nothing = None

    instance, before = Kind(), dict(vars(Kind))
    instance.slot = 1
    with patched(Kind, "inherited", 2), patched(Kind, "nothing", 2), patched(instance, "slot", 2):
        assert (instance.inherited, instance.nothing, instance.slot) == (2, 2, 2)
    assert (dict(vars(Kind)), instance.slot) == (before, 1)


def tagging(tag):
    return lambda original, *args: [tag, *original(*args)]


@pytest.mark.parametrize("order", list(permutations("abc")), ids="".join)
def test_wrappers_end_in_any_order(order):
    def function():
        return []

    owner, blocks = SimpleNamespace(function=function), {tag: ExitStack() for tag in "abc"}
    for tag, block in blocks.items():
        block.enter_context(wrapped(owner, "function", tagging(tag)))
    for tag in order:
        blocks.pop(tag).close()
        assert owner.function() == list(reversed(blocks))
    assert owner.function is function


def test_another_librarys_patch_stays_and_ours_does_not():
    owner = SimpleNamespace(function=list)
    with wrapped(owner, "function", tagging("ours")):
        found = owner.function
        owner.function = lambda: ["theirs", *found()]
    assert owner.function() == ["theirs"]


def test_wrapped_methods_bind_as_before():
    class Kind:
        static = staticmethod(lambda: [])
        of_class = classmethod(lambda cls: [cls])

        def plain(self):
            return [self]

    class Child(Kind):
        pass

    child = Child()
    with ExitStack() as stack:
        for name in ("static", "of_class", "plain"):
            stack.enter_context(wrapped(Kind, name, tagging(0)))
        assert (child.static(), child.of_class(), child.plain()) == ([0], [0, Child], [0, child])
