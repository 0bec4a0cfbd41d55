"""Models whose weights are spread over ranks: by `fully_shard`, by the older FSDP wrapper, or as plain DTensors."""

import contextlib
import math
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from batchfit._backends import registry
from batchfit._trial.objects import shallow_restorer
from batchfit._trial.oom import is_oom
from batchfit._trial.snapshot import Snapshot


def is_dtensor(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and issubclass(type(value), module.DTensor)


def local_shard(tensor: torch.Tensor) -> Any:
    """What this rank holds. A DTensor's shape and storage speak of the whole."""
    return tensor._local_tensor if is_dtensor(tensor) else tensor


def is_older_wrapper(module: torch.nn.Module) -> bool:
    return registry.is_instance(module, "torch.distributed.fsdp", "FullyShardedDataParallel")


def _state_of(module: torch.nn.Module) -> Any:
    return module._get_fsdp_state() if registry.is_instance(module, "torch.distributed.fsdp", "FSDPModule") else None


def _groups_of(module: torch.nn.Module) -> list[Any]:
    """The sets of weights that `fully_shard` gathers at once for this module."""
    if (state := _state_of(module)) is None:
        return []
    return (
        state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [*filter(None, [state._fsdp_param_group])]
    )


def is_sharded(model: torch.nn.Module) -> bool:
    has_fsdp = any(_state_of(layer) or is_older_wrapper(layer) for layer in model.modules())
    return has_fsdp or any(map(is_dtensor, model.parameters()))


def is_freed(tensor: torch.Tensor) -> bool:
    """Whether its storage is freed, as a gathered weight's is between uses. Reading it would crash the process."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return is_plain and tensor.numel() > 0 and not tensor.untyped_storage().nbytes()


def reshard(modules: Iterable[torch.nn.Module]) -> None:
    """After a forward pass without a backward one, the root's `parameters()` are still the gathered ones."""
    for module in modules:
        for group in _groups_of(module):
            group._to_sharded()


def computing_device(module: torch.nn.Module) -> Any:
    """None if it is not FSDP's. Offloaded weights wait on the host, and say nothing of it."""
    state = _state_of(module)
    return state._device if state else module.compute_device if is_older_wrapper(module) else None


def data_parallel_ranks(model: torch.nn.Module) -> int:
    """The number of FSDP's ranks. Under tensor parallelism alone, all ranks get the same rows."""
    counts = [group.mesh_info.mesh.size() for layer in model.modules() for group in _groups_of(layer)]
    for wrapper in filter(is_older_wrapper, model.modules()):
        groups = filter(None, (wrapper.process_group, getattr(wrapper, "_inter_node_pg", None)))
        counts.append(math.prod(group.size() for group in groups))
    return max(counts, default=1)


def _weights_of(model: torch.nn.Module) -> list[Any]:
    return [weight for layer in model.modules() for group in _groups_of(layer) for weight in group.fsdp_params]


def ranks_spanned(model: torch.nn.Module) -> int:
    shards = [weight.sharded_param for weight in _weights_of(model)]
    meshes = [weight.device_mesh.size() for weight in (*shards, *model.parameters()) if is_dtensor(weight)]
    return max([data_parallel_ranks(model), *meshes])


@contextlib.contextmanager
def padded_with_ones(model: torch.nn.Module) -> Iterator[None]:
    """A trial's weight is this rank's shard, repeated. That of a short weight, such as a scale, may be all padding."""
    paddings = [
        weight._sharded_param_data[local_shard(weight.sharded_param).numel() :] for weight in _weights_of(model)
    ]
    try:
        for padding in paddings:
            padding.detach().fill_(1)
        yield
    finally:
        for padding in paddings:
            padding.detach().zero_()


def note_that_errors_end_the_run(error: BaseException) -> None:
    if is_oom(error):
        error.add_note(
            "batchfit cannot run a batch again when the model is sharded, since the other ranks have gone on. "
            "Resume from your last checkpoint with a larger margin, or with memory_limit."
        )


def save(module: torch.nn.Module, snapshot: Snapshot) -> None:
    """FSDP's own record of a module, to be called before the module's attributes are saved.

    A trial's first step sets FSDP up, a step that fails leaves it half way, and what a trial has gathered is not the
    real weights. So whatever is gathered is dropped, and the record goes back to what it was.
    """
    if _state_of(module):
        _save_state(module, snapshot)
    elif is_older_wrapper(module):
        _save_older_wrapper(module, snapshot)


def _save_records(records: Iterable[object], snapshot: Snapshot) -> None:
    for record in records:
        if not snapshot.has(attributes := vars(record)):
            snapshot.skip(attributes)
            for container in (attributes, *attributes.values()):
                if type(container) in (dict, list, set):
                    snapshot.on_restore(shallow_restorer(container))


def _wait_for(device: Any) -> None:
    """FSDP has streams of its own, which may still be writing to what is about to be freed."""
    torch.get_device_module(device).synchronize(device)


def _save_state(module: torch.nn.Module, snapshot: Snapshot) -> None:
    state, groups = _state_of(module), _groups_of(module)
    weights = [weight for group in groups for weight in group.fsdp_params]

    def drop_gathered() -> None:
        _wait_for(state._device)
        reshard([module])
        for weight in weights:
            if hasattr(weight, "_unsharded_param"):
                weight._unsharded_param.grad = None
            weight.free_unsharded_param()

    reshard([module])
    snapshot.on_restore(drop_gathered)
    _save_records([state, state._state_ctx, state._comm_ctx, *groups, *weights], snapshot)


def _save_older_wrapper(wrapper: Any, snapshot: Snapshot) -> None:
    _save_records([wrapper._exec_order_data], snapshot)
    if not (handle := wrapper._handle):
        return
    flat = handle.flat_param
    # It points each weight at the gathered memory and back, and stops half way at an error.
    places = [(weight, weight.data) for weight in (flat, *(flat._params or ()))]

    def drop_gathered() -> None:
        _wait_for(wrapper.compute_device)
        if hooked := getattr(flat, "_post_backward_hook_state", None):
            hooked[-1].remove()
        for weight, data in places:
            weight.data, weight.grad = data, None
        for name in ("_full_param_padded", "_full_prec_full_param_padded", "_mp_shard"):
            if (gathered := getattr(flat, name, None)) is not None:
                gathered.untyped_storage().resize_(0)

    snapshot.on_restore(drop_gathered)
    _save_records([handle, flat], snapshot)
