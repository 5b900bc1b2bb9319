"""Finds the script's models and names their tensors, without knowing any trainer."""

from __future__ import annotations

import gc
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torch.optim import Optimizer

from funcgrad.pytorch.private import saved_buffers

_WRAPPERS = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}


@dataclass(frozen=True)
class Model:
    module: nn.Module
    params: dict[str, Tensor]
    """Those that get gradients, or that an optimizer holds."""
    loose: frozenset[str]
    """The names of those that belong to no module."""
    keys: dict[str, str]
    """For each name, one that stays the same where a script wraps the network differently."""
    roots: dict[nn.Module, str]
    """The outermost modules, frozen ones too, with the prefix of their tensors' names."""
    is_replicated: bool

    def state(self) -> dict[str, Tensor]:
        """Every weight and buffer by its key."""
        found = {name: self.params[name] for name in self.loose}
        for root, prefix in self.roots.items():
            found |= {prefix + key: tensor for _, key, tensor in _tensors(root)}
        return found


def held_by(optimizer: Optimizer) -> list[Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"]]


def find_model(optimizers: Sequence[Optimizer], modules: Mapping[int, nn.Module]) -> Model:
    """`modules` holds the script's weakly, in the order in which it made them."""
    held = {id(p): p for optimizer in optimizers for p in held_by(optimizer)}
    gc.collect()  # So that every start has dropped the same ones.
    roots = _roots(list(modules.values()))
    trained = [root for root in roots if any(id(p) in held for p in root.parameters())]
    labels = _labels([*trained, *(root for root in roots if root not in trained)])
    prefixes = {root: "" if trained == [root] else f"{label}." for root, label in labels.items()}
    params: dict[str, Tensor] = {}
    keys, seen, tracked = {}, set(), {}
    for root, prefix in prefixes.items():
        for name, key, tensor in _tensors(root):
            is_trainable = isinstance(tensor, nn.Parameter) and tensor.requires_grad
            if (is_trainable or id(tensor) in held) and id(tensor) not in seen:
                params[prefix + name], keys[prefix + name] = tensor, prefix + key
                tracked[labels[root]] = root
            seen.add(id(tensor))
    loose = {f"optimized tensor {i}": p for i, p in enumerate(held.values()) if id(p) not in seen}
    module = next(iter(tracked.values())) if len(tracked) == 1 else nn.ModuleDict(tracked)
    keys |= {name: name for name in loose}
    is_replicated = any(map(_replicates, modules.values()))
    return Model(module, params | loose, frozenset(loose), keys, prefixes, is_replicated)


def _replicates(module: nn.Module) -> bool:
    """Whether it is a DistributedDataParallel over all ranks that leaves no parameter out."""
    if not isinstance(module, DistributedDataParallel):
        return False
    return module.process_group.size() == dist.get_world_size() and not module.parameters_to_ignore


def _roots(modules: Sequence[nn.Module]) -> list[nn.Module]:
    """The outermost ones that hold tensors."""
    for module in modules:
        # After a validation, FSDP's root shows its gathered parameters.
        getattr(type(module), "reshard", lambda _: None)(module)
    inner = {id(child) for module in modules for child in module.children()}
    roots = [_unwrapped(module) for module in modules if id(module) not in inner]
    contained = {id(m) for root in roots for m in root.modules() if m is not root}
    roots = [root for root in dict.fromkeys(roots) if id(root) not in contained]
    held = {root: {id(tensor) for *_, tensor in _tensors(root)} for root in roots}
    # A slice or a list of another's layers is no model of its own.
    return [root for root in roots if held[root] and not any(held[root] < h for h in held.values())]


def _unwrapped(module: nn.Module) -> nn.Module:
    if isinstance(module, DistributedDataParallel | DataParallel):
        return _unwrapped(module.module)
    inner = dict(module.named_children()).get("_orig_mod")  # What torch.compile has wrapped.
    return module if inner is None else _unwrapped(inner)


def _labels(roots: Iterable[nn.Module]) -> dict[nn.Module, str]:
    counts: Counter[str] = Counter()
    labels = {}
    for root in roots:
        kind = type(root).__name__.removeprefix("FSDP")
        counts[kind] += 1
        labels[root] = kind if counts[kind] == 1 else f"{kind}_{counts[kind]}"
    return labels


def _tensors(root: nn.Module) -> list[tuple[str, str, Tensor]]:
    """Each with its name, and with that name less the path that all parameters share."""
    found: dict[str, Tensor] = {}
    for path, module in root.named_modules(remove_duplicate=False):
        parts = [part for part in path.split(".") if part and part not in _WRAPPERS]
        own = dict(module.named_parameters(recurse=False)) | saved_buffers(module)
        found |= {".".join([*parts, name]): tensor for name, tensor in own.items()}
    paths = [name.split(".")[:-1] for name, t in found.items() if isinstance(t, nn.Parameter)]
    levels = takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))
    shared = "".join(f"{parts[0]}." for parts in levels)
    return [(name, name.removeprefix(shared), tensor) for name, tensor in found.items()]
