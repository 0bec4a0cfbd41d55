"""Saves torch's tensors and generators. Modules, optimizers and schedulers are plain objects around those."""

import collections
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from batchfit._backends.torch import copies, paged, sharding
from batchfit._backends.torch.frozen import FrozenWeights, has_plain_storage, storage_key
from batchfit._trial.objects import holds_state, may_be_data, shallow_restorer
from batchfit._trial.snapshot import MOST_OBJECTS, Saver, Snapshot

_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")


def started_accelerators() -> list[Any]:
    """`torch.cuda` and its like, without starting any."""
    started = [backend for backend in (torch.cuda, torch.xpu) if backend.is_initialized()]
    return [*started, torch.mps] if torch.backends.mps.is_available() else started


class TorchSaver(Saver):
    def save_globals(self, snapshot: Snapshot) -> None:
        snapshot.on_restore(functools.partial(torch.set_rng_state, torch.get_rng_state()))
        if snapshot.may_watch:
            paged.share_buffers(snapshot)
        for module in started_accelerators():
            for index in range(module.device_count()):
                snapshot.on_restore(functools.partial(module.set_rng_state, module.get_rng_state(index), index))

    def save(self, value: object, snapshot: Snapshot) -> bool:
        if isinstance(value, torch.Generator):
            snapshot.on_restore(functools.partial(value.set_state, value.get_state()))
        elif isinstance(value, torch.Tensor):
            is_weight = value.requires_grad or isinstance(value, torch.nn.Parameter) or snapshot.is_root(value)
            if is_weight or snapshot.affords(value.numel() * value.element_size()):
                _save_tensor(value, snapshot)
            elif not value.is_inference():
                version = value._version
                snapshot.leave_out(f"a large tensor of shape {list(value.shape)}", lambda: value._version != version)
        elif isinstance(value, torch.nn.Module | torch.optim.Optimizer):
            _save_owner(value, snapshot)
        else:
            return False
        return True


def _save_owner(owner: Any, snapshot: Snapshot) -> None:
    """Weights, buffers and optimizer state are saved whatever their size."""
    if isinstance(owner, torch.nn.Module):
        sharding.save(owner, snapshot)
        tensors = [*owner.parameters(recurse=False), *owner.buffers(recurse=False)]
    else:
        tensors = [value for state in owner.state.values() for value in state.values() if torch.is_tensor(value)]
    for tensor in tensors:
        if torch.nn.parameter.is_lazy(tensor):  # its first call makes it a module of another class
            snapshot.on_restore(functools.partial(setattr, owner, "__class__", type(owner)))
        if not snapshot.has(tensor):
            snapshot.skip(tensor)
            _save_tensor(tensor, snapshot, is_weight=isinstance(owner, torch.nn.Module))
    if isinstance(owner, torch.jit.ScriptModule):
        _save_scripted_attributes(owner._c, snapshot)
    for child in owner.children() if isinstance(owner, torch.nn.Module) else ():
        snapshot.add(child)
    snapshot.add_attributes(owner, in_full=isinstance(owner, torch.optim.Optimizer))


def _save_scripted_attributes(compiled: Any, snapshot: Snapshot) -> None:
    """TorchScript keeps the mode and every other attribute outside Python."""
    for name, value in torch._C._jit_debug_module_iterators(compiled)["named_attributes"]:
        if not isinstance(value, torch._C.ScriptModule | torch.ScriptObject):
            snapshot.add(value)
            snapshot.on_restore(functools.partial(compiled.setattr, name, value))


def _save_hooks(tensor: torch.Tensor, snapshot: Snapshot) -> None:
    """Autograd holds on to the dict that the first hook made, so that is emptied and not replaced."""
    for name in _HOOKS:
        if (hooks := getattr(tensor, name)) is None:
            snapshot.on_restore(functools.partial(_remove_hooks, tensor, name))
        else:
            snapshot.on_restore(shallow_restorer(hooks))


def _remove_hooks(tensor: torch.Tensor, name: str) -> None:
    if hooks := getattr(tensor, name):
        hooks.clear()


def _is_leaf(tensor: torch.Tensor) -> bool:
    """`is_leaf` raises for some views of a weight that has been updated since, as FSDP leaves them on its modules."""
    is_such_a_view = type(tensor) is torch.Tensor and tensor._is_view() and tensor._base.requires_grad
    return not is_such_a_view and tensor.is_leaf


def _save_tensor(tensor: torch.Tensor, snapshot: Snapshot, is_weight: bool = False) -> None:
    if torch.nn.parameter.is_lazy(tensor):
        snapshot.on_restore(functools.partial(_make_lazy_again, tensor, type(tensor), tensor.data))
        return
    if sharding.is_freed(tensor):
        return
    if is_weight or isinstance(tensor, torch.nn.Parameter):  # a quantised one keeps its scales there
        _save_attributes(tensor, snapshot)
    if _is_leaf(tensor) and tensor.requires_grad:
        _save_gradient(tensor, snapshot)
    if isinstance(tensor, torch.nn.Parameter) or tensor.requires_grad:
        _save_hooks(tensor, snapshot)
    if tensor.is_meta:
        return
    may_wait = (is_weight or isinstance(tensor, torch.nn.Parameter)) and not snapshot.is_root(tensor)
    if not (may_wait and snapshot.watch(FrozenWeights).takes(tensor)):
        snapshot.on_restore(copies.restorer(tensor, tensor, snapshot.stash))
    needs_grad = tensor.requires_grad
    snapshot.on_restore(
        lambda: _is_leaf(tensor) and tensor.requires_grad != needs_grad and tensor.requires_grad_(needs_grad)
    )


def _make_lazy_again(tensor: torch.Tensor, kind: type, placeholder: Any) -> None:
    if type(tensor) is not kind:
        for name in _HOOKS:
            _remove_hooks(tensor, name)
        tensor.grad, tensor.data, tensor.__class__ = None, placeholder, kind


def _save_attributes(weight: Any, snapshot: Snapshot) -> None:
    """A tensor among them that is the weight's own memory is not copied a second time."""
    for value in vars(weight).values():
        if has_plain_storage(value) and has_plain_storage(weight) and storage_key(value) == storage_key(weight):
            snapshot.skip(value)
        elif not torch.is_tensor(value) and any(map(torch.is_tensor, getattr(value, "__dict__", {}).values())):
            snapshot.add(value, is_root=True)
    snapshot.add(vars(weight))


def _save_gradient(weight: Any, snapshot: Snapshot) -> None:
    gradient = weight.grad
    if gradient is None or gradient.is_meta:
        snapshot.on_restore(functools.partial(setattr, weight, "grad", gradient))
        return
    # Not the tensor itself, which would stay on the device beside the gradients of the trials.
    read, device = copies.copy_of(gradient, snapshot.stash), gradient.device
    snapshot.on_restore(lambda: setattr(weight, "grad", read().to(device, copy=True)))


def reachable(roots: Iterable[object]) -> Iterator[object]:
    """The roots and what hangs on them, but for what may be a data set."""
    seen: set[int] = set()
    pending = collections.deque((root, True) for root in roots)
    while pending:
        value, is_root = pending.popleft()
        if id(value) in seen or isinstance(value, str | int | float | type | None):
            continue
        seen.add(id(value))
        yield value
        if isinstance(value, torch.Tensor):
            children: Iterable[object] = [value.grad] if _is_leaf(value) else []
        elif isinstance(value, dict | list | tuple | collections.deque):
            items = value.values() if isinstance(value, dict) else value
            children = items if is_root or len(value) <= MOST_OBJECTS else ()
        elif isinstance(value, torch.jit.ScriptModule):
            children = [*value.parameters(), *value.buffers()]
        else:
            is_looked_into = is_root or (holds_state(value) and not may_be_data(value))
            children = getattr(value, "__dict__", {}).values() if is_looked_into else ()
        pending.extend((child, False) for child in children if not (isinstance(child, dict) and not child))


def storage_bytes(values: Iterable[Any], device: Any = None) -> int:
    """The memory behind the tensors among `values`, with what they share counted once."""
    tensors = (sharding.local_shard(value) for value in values if issubclass(type(value), torch.Tensor))
    built = (tensor for tensor in tensors if not torch.nn.parameter.is_lazy(tensor))
    dense = (tensor for tensor in built if tensor.layout == torch.strided and device in (None, tensor.device))
    # The fake tensors of `torch.compile` claim a device, but their storage is on `meta`.
    storages = (storage for tensor in dense if (storage := tensor.untyped_storage()).device == tensor.device)
    return sum({storage._cdata: storage.nbytes() for storage in storages}.values())
