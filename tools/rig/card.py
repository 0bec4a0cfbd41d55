"""Makes torch's `meta` device behave as a card: each tensor on it takes a block from a model of an allocator."""

import contextlib
import functools
import weakref
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from batchfit._backends.torch import devices
from tools.rig.mps_allocator import MpsAllocator

MULTIPLICATIONS = {torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten.bmm.default}
#: Most of `meta`'s kernels are slow Python, and a job repeats a few signatures. So each is worked out once.
_shortcuts = {}


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        return [value]
    return [tensor for part in value for tensor in tensors_in(part)] if isinstance(value, list | tuple) else []


def _signature(value):
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype, value.is_meta
    if isinstance(value, list | tuple):
        return tuple(map(_signature, value))
    return float if isinstance(value, float) else value


def _maker_of(output):
    if isinstance(output, torch.Tensor):
        return functools.partial(
            torch.empty_strided, output.shape, output.stride(), dtype=output.dtype, device=output.device
        )
    if isinstance(output, list | tuple):
        kind, makers = type(output), [_maker_of(part) for part in output]
        return lambda: kind([make() for make in makers])
    return lambda: output


def _shortcut_for(operation, arguments, output):
    """A function of the arguments that gives the same result; None where only the operation itself can."""
    inputs, outputs = tensors_in(arguments), tensors_in(output)
    if not (inputs and inputs[0].is_meta) or torch.Tag.inplace_view in operation.tags:
        return None
    if operation._schema.is_mutable:
        if output is None:
            return lambda arguments: None
        return (lambda arguments: arguments[0]) if output is arguments[0] else None
    given = {tensor.untyped_storage()._cdata for tensor in inputs}
    if any(tensor.untyped_storage()._cdata in given for tensor in outputs):
        return None
    make = _maker_of(output)
    return lambda arguments: make()


def _run(operation, arguments, keywords):
    key = (operation, _signature(arguments), _signature(tuple(keywords.items())))
    if shortcut := _shortcuts.get(key):
        return shortcut(arguments)
    output = operation(*arguments, **keywords)
    if key not in _shortcuts:
        _shortcuts[key] = _shortcut_for(operation, arguments, output)
    return output


class _Allocating(TorchDispatchMode):
    def __init__(self, allocator):
        super().__init__()
        self._allocator, self._live = allocator, {}

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation.is_view:
            return operation(*args, **(kwargs or {}))
        if operation is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            return 1  # a card would give some value
        output = _run(operation, args, kwargs or {})
        for tensor in tensors_in(output):
            if tensor.is_meta:
                self._back(tensor.untyped_storage())
        if operation in MULTIPLICATIONS and output.is_meta:
            # On a card the backward pass has a thread of its own.
            self._allocator.note_multiplication("backward" if torch._C._current_autograd_node() else "forward")
        return output

    def _back(self, storage):
        key = storage._cdata
        if key not in self._live and storage.nbytes():
            block = self._allocator.allocate(storage.nbytes())
            self._live[key] = weakref.ref(storage, functools.partial(self._free, key, block))

    def _free(self, key, block, _reference):
        del self._live[key]
        self._allocator.free(block)


@contextlib.contextmanager
def meta_as_card(allocator):
    """Inside, batchfit serves `meta` with the class that it has for CUDA or for MPS. Build the model inside."""
    kind = devices.Mps if isinstance(allocator, MpsAllocator) else devices.Accelerator
    with (
        mock.patch.object(devices, "Meta", functools.partial(kind, backend=allocator)),
        mock.patch.object(torch.cuda, "empty_cache", allocator.empty_cache),  # for Lightning's own finder
        _Allocating(allocator),
    ):
        yield allocator
