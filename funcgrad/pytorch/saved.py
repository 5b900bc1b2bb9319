"""Reads what an autograd node has saved, without ever running a hook on saved tensors.

Such a hook may recompute a checkpoint, load a tensor, or count its calls. So each is wrapped when
it is installed. For the user's code the wrapper runs the hook. Under `without_hooks` it gives what
the hook gave to the running node, if that node is `remembered`, and otherwise it refuses.
"""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from funcgrad.pytorch.autograd import custom_function, metadata, running_node
from funcgrad.pytorch.dispatch import NotRepeatable
from funcgrad.pytorch.registry import TorchName
from funcgrad.pytorch.tensors import has_own_dispatch
from funcgrad.pytorch.training import CallsUsersCode

_FEATURE = "the hooks on saved tensors"
_INSTALL = CallsUsersCode(
    "torch._C._autograd._push_saved_tensors_default_hooks", needed_for=_FEATURE
)
_INSTALLED = TorchName("torch._C._autograd._top_saved_tensors_default_hooks", needed_for=_FEATURE)
_REMOVE = TorchName("torch._C._autograd._pop_saved_tensors_default_hooks", needed_for=_FEATURE)
_INSTALL_ON_ONE = TorchName("torch._C._autograd.SavedTensor.register_hooks", needed_for=_FEATURE)
_GIVEN = "funcgrad unpacked"
BEHIND_HOOK = "saved tensors are behind a hook, as under a checkpoint or with offloading"
_WITH_WORKSPACE = re.compile("Attention|Rnn|Lstm|Gru|BatchNorm|Ctc|EmbeddingBag|Rrelu")

Follow = Callable[[Tensor], Callable[[Tensor], object] | None]
"""Takes a tensor that is saved. What it returns takes the one that is given back for it."""


class _HookState(threading.local):
    refuses_hooks = False


_thread = _HookState()


@contextmanager
def without_hooks() -> Iterator[None]:
    before, _thread.refuses_hooks = _thread.refuses_hooks, True
    try:
        yield
    finally:
        _thread.refuses_hooks = before


@dataclass(frozen=True, eq=False)
class _Unpack:
    hook: Callable[[object], Tensor]

    def __call__(self, packed: object) -> Tensor:
        node = running_node()
        # By the id of the packed object, which is held so that the id stays its own.
        given: dict[int, tuple[object, Tensor | None]] = {}
        if node is not None:
            given = metadata(node).get(_GIVEN, given)
        if _thread.refuses_hooks:
            _, known = given.get(id(packed), (None, None))
            if known is None:
                raise NotRepeatable(BEHIND_HOOK)
            return known
        tensor = self.hook(packed)
        # A hook may pack several tensors as one object, and tell them apart by their turn.
        _, earlier = given.get(id(packed), (None, tensor))
        given[id(packed)] = packed, tensor if earlier is tensor else None
        return tensor


@contextmanager
def wrapping_hooks() -> Iterator[None]:
    """Those that are installed in the block, and those that this thread has already."""
    with _INSTALL.wrapped(_install), _INSTALL_ON_ONE.wrapped(_install):
        earlier = []
        while (pair := _INSTALLED(True)) is not None:
            earlier.append(pair)
            _REMOVE()
        for pair in reversed(earlier):
            _INSTALL(*pair)
        yield


def _install(original: Callable[..., object], *arguments: Any) -> None:
    *owner, pack, unpack = arguments
    # The compiler builds hooks that are modules into its graphs.
    if torch.compiler.is_compiling() or isinstance(unpack, nn.Module | _Unpack):
        original(*arguments)
    elif _thread.refuses_hooks:
        original(*owner, lambda _: None, _Unpack(_refuse))
    else:
        original(*owner, pack, _Unpack(unpack))


def following_hooks(begins: Callable[[bool], Follow | None]) -> AbstractContextManager[None]:
    """Ask `begins` whenever hooks are installed, and tell it whether they are a checkpoint's."""

    def install(original: Callable[..., object], pack: Any, unpack: Any) -> None:
        if not (torch.compiler.is_compiling() or isinstance(unpack, nn.Module | _Unpack)):
            owner = getattr(pack, "__qualname__", "").partition(".")[0]
            # What a checkpoint saves while it runs again is what it then gives back.
            if owner != "_recomputation_hook" and (follow := begins(owner == "_checkpoint_hook")):
                pack, unpack = _followed(pack, unpack, follow)
        original(pack, unpack)

    return _INSTALL.wrapped(install)


def _followed(pack: Any, unpack: Any, follow: Follow) -> tuple[object, object]:
    follow = torch.compiler.disable(follow)

    @wraps(pack)
    def packing(tensor: Tensor) -> object:
        return follow(tensor), pack(tensor)

    def unpacking(pair: Any) -> object:
        given_back, packed = pair
        tensor = unpack(packed)
        if given_back:
            given_back(tensor)
        return tensor

    return packing, unpacking


def may_be_workspace(tensor: Tensor) -> bool:
    """For one that needs no gradient: whether the running node may use only some of it, or none.

    Fused kernels save memory that they have not filled, and BatchNorm its running statistics.
    """
    node = running_node()
    if node is None or tensor.dtype == torch.bool:
        return node is None
    return custom_function(node) is not None or bool(_WITH_WORKSPACE.search(node.name()))


def _refuse(_: object) -> Tensor:
    raise NotRepeatable(BEHIND_HOOK)


def are_hooks_installed() -> bool:
    """Whether what an op saved now would be packed by a hook."""
    return _INSTALLED(True) is not None


def remembered(node: Node, hooks: ExitStack) -> None:
    """Let the hooks that the node has so far read its saved tensors. Then those are let go."""
    table = metadata(node)
    table[_GIVEN] = given = {}  # type: ignore[var-annotated]
    hooks.callback(table.pop, _GIVEN, None)
    hooks.enter_context(node.register_hook(lambda *_: given.clear()))


def is_behind_hook(node: Node, name: str | None = None) -> bool:
    """Whether reading one saved tensor, or any, would have to run a hook.

    In torch 2.9 that does not show, and only the wrapper tells, when it refuses.
    """
    names = _raw_names(node.__class__) if name is None else [f"_raw_saved_{name}"]
    for raw_name in names:
        raws = getattr(node, raw_name, ())
        for raw in raws if isinstance(raws, tuple) else [raws]:
            hook = getattr(raw, "unpack_hook", None)
            if hook is not None and not (isinstance(hook, _Unpack) and _GIVEN in metadata(node)):
                return True
    return False


@cache
def _raw_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def saved(node: Node, name: str) -> Any:
    """An argument or a result of the node's forward op, by its name in ATen."""
    if is_behind_hook(node, name):
        raise NotRepeatable(BEHIND_HOOK)
    with without_hooks():
        value = getattr(node, f"_saved_{name}")
    if isinstance(value, Tensor):
        require_plain(value)
    return value


def saved_tensor(node: Node, name: str) -> Tensor | None:
    """None if the node has no such tensor, or if reading it would run a hook."""
    if not hasattr(node, f"_raw_saved_{name}") or is_behind_hook(node, name):
        return None
    try:
        with without_hooks():
            tensor: Tensor | None = getattr(node, f"_saved_{name}")
    except RuntimeError:  # Or it was freed or changed, which the backward pass will say itself.
        return None
    return tensor


def saved_by_function(node: Any) -> list[Tensor]:
    """What an `autograd.Function` has saved, or nothing if reading it would run a hook."""
    try:
        with without_hooks():
            return [tensor for tensor in node.saved_tensors if tensor is not None]
    except RuntimeError:  # Or it was freed or changed, which the backward pass will say itself.
        return []


def saved_number(node: Node, name: str) -> Any:
    """An argument of a node's forward op that is no tensor, or None if it has no such one."""
    if hasattr(node, f"_raw_saved_{name}"):
        return None
    return getattr(node, f"_saved_{name}", None)


def require_plain(tensor: Tensor) -> None:
    """Ops on it must run nobody's code, and must not read memory that is gone."""
    if has_own_dispatch(tensor):
        raise NotRepeatable(f"a {type(tensor).__name__} is a tensor with code of its own")
    if tensor.layout == torch.strided and not has_memory(tensor):
        raise NotRepeatable("a saved tensor has no memory, as with the weights under FSDP")


def has_memory(tensor: Tensor) -> bool:
    return not tensor.numel() or bool(tensor.untyped_storage().nbytes())
