"""The insides of DistributedDataParallel and FSDP2."""

from __future__ import annotations

import copy
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from funcgrad.pytorch.private import communication_hooks, is_dtensor


def copy_hooks(wrapper: nn.Module, onto: Any) -> None:
    """Register a wrapper's communication hooks again, each with a state of its own."""
    hooks, onto._comm_hooks = communication_hooks(wrapper), []
    kept = [*wrapper.modules(), *wrapper.parameters(), *dist.distributed_c10d._world.pg_map]
    for hook, state in hooks:
        memo = {id(item): item for item in kept}
        if not hasattr(state, "__slots__"):
            onto.register_comm_hook(copy.deepcopy(state, memo), hook)
            continue
        own = object.__new__(type(state))  # PowerSGD's own way to be copied forgets its group.
        for name in filter(lambda name: hasattr(state, name), state.__slots__):
            setattr(own, name, copy.deepcopy(getattr(state, name), memo))
        onto.register_comm_hook(own, hook)


def renew_reducer(wrapper: Any) -> None:
    """Give DistributedDataParallel a new reducer, as unpickling does. The old one is untouched."""
    parameters, sparse = wrapper._build_params_for_reducer()
    names = wrapper._build_debug_param_to_name_mapping(parameters)
    wrapper._ddp_init_helper(parameters, sparse, names, wrapper.static_graph)
    wrapper._has_rebuilt_buckets = False
    if wrapper.static_graph:
        wrapper._static_graph_delay_allreduce_enqueued = False
        wrapper.reducer._set_static_graph()
    copy_hooks(wrapper, wrapper)


def _fully_sharded(modules: Iterable[nn.Module]) -> list[Any]:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return [m for m in modules if isinstance(m, fsdp.FSDPModule)] if fsdp else []


def _groups(module: Any) -> list[Any]:
    state = module._get_fsdp_state()
    return list(filter(None, vars(state).get("_fsdp_param_groups") or [state._fsdp_param_group]))


def is_sharded(model: object) -> bool:
    if not isinstance(model, nn.Module):
        return False
    return bool(_fully_sharded(model.modules())) or any(map(is_dtensor, model.parameters()))


def reshard(model: nn.Module) -> None:
    """After a forward pass without a backward one, FSDP2 shows its gathered parameters."""
    for module in _fully_sharded(model.modules()):
        module.reshard()


def data_ranks(model: nn.Module) -> list[int]:
    """The ranks, this one among them, whose gradients FSDP2 averages."""
    meshes = (g.mesh_info.mesh for m in _fully_sharded(model.modules()) for g in _groups(m))
    return next((mesh.mesh.flatten().tolist() for mesh in meshes), [])


def fsdp_state(modules: Iterable[nn.Module]) -> list[Any]:
    """The objects in which FSDP2 keeps its settings, and its place in a step."""
    found = []
    for module in _fully_sharded(modules):
        state = module._get_fsdp_state()
        found += [state, state._state_ctx, state._comm_ctx]
        for group in _groups(module):
            found += [group, *group.fsdp_params]
    return found


def gathered(modules: Iterable[nn.Module]) -> list[Tensor]:
    """The tensors into which FSDP2 gathers. Between steps they have no memory."""
    return [t for item in fsdp_state(modules) for t in vars(item).get("all_gather_outputs", ())]


@contextmanager
def unsynced_aside(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Without the gradients that FSDP2 has yet to reduce, which are back after the block."""
    places: list[tuple[Any, str]] = []
    for item in fsdp_state(modules):
        for name in ("unsharded_accumulated_grad", "_partial_reduce_output"):
            places += [(item, name)] if name in vars(item) else []
        places += [(item._unsharded_param, "grad")] if "_unsharded_param" in vars(item) else []
    before = [getattr(*place) for place in places]
    try:
        for place in places:
            setattr(*place, None)
        yield
    finally:
        for place, value in zip(places, before, strict=True):
            setattr(*place, value)


def put_local(tensor: Any, local: Tensor) -> None:
    """FSDP2's first call may pad a parameter's local part anew."""
    tensor._local_tensor = local


@contextmanager
def watchdog_limit(group: Any, device: torch.device, limit: timedelta) -> Iterator[None]:
    """NCCL ignores a collective's own timeout, and gives it the group's when it starts."""
    backend = group._get_backend(device)
    backend = getattr(backend, "wrapped_pg", backend)  # With TORCH_DISTRIBUTED_DEBUG=DETAIL.
    before = backend.options._timeout
    backend.options._timeout = limit
    try:
        yield
    finally:
        backend.options._timeout = before
