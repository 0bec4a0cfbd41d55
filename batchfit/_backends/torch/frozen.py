"""Leaves a large frozen model out of the saved copy.

That a weight has no gradient does not show that it stays as it is: a teacher is averaged, a backbone thaws. So every
op is watched, and a weight is saved just before the first one that writes to it.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from optree import tree_leaves
from torch.utils._python_dispatch import TorchDispatchMode

from batchfit._backends.torch import copies
from batchfit._core.errors import warn
from batchfit._trial.objects import Undo
from batchfit._trial.snapshot import Snapshot, Watch
from batchfit._trial.stash import Stash


def storage_key(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def has_plain_storage(value: Any) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and value.layout == torch.strided
        and type(value).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    )


def _checksum(tensor: torch.Tensor) -> int:
    """The sum of the storage in 64-bit words, which torch takes without making a wider copy."""
    return int(torch.empty(0, dtype=torch.int64, device=tensor.device).set_(tensor.untyped_storage()).sum())


def _view_of(tensor: torch.Tensor) -> tuple[object, ...]:
    return storage_key(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


@functools.cache
def _written_arguments(operation: Any) -> list[tuple[int, str]]:
    arguments = enumerate(operation._schema.arguments)
    if operation.namespace == "c10d":  # collectives do not declare what they write
        return [(index, argument.name) for index, argument in arguments]
    return [
        (index, argument.name) for index, argument in arguments if argument.alias_info and argument.alias_info.is_write
    ]


def storages_written_by(operation: Any, arguments: Any, keywords: Any) -> Iterator[int]:
    for index, name in _written_arguments(operation):
        written = tree_leaves(arguments[index] if index < len(arguments) else keywords.get(name))
        yield from map(storage_key, filter(has_plain_storage, written))


class _Weight:
    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor, self._original, self._checksum = tensor, tensor.data, _checksum(tensor)
        self._restore_values: Undo | None = None

    @property
    def was_replaced(self) -> bool:
        """Whether `weight.data = ...` has replaced it, which runs no op and writes nothing."""
        return _view_of(self._tensor) != _view_of(self._original)

    def save(self, stash: Stash) -> None:
        if self._restore_values is None:
            self._restore_values = copies.restorer(self._tensor, self._original, stash)
            self._original = self._tensor

    def restore(self) -> None:
        if self._restore_values:
            self._restore_values()
        elif self.was_replaced:
            self._tensor.data = self._original
        elif _checksum(self._tensor) != self._checksum:
            warn(
                f"A trial changed a frozen weight of shape {list(self._tensor.shape)} unseen (through NumPy, from "
                "another thread or in a custom kernel), so it was not saved. "
                "Load the weights again, and name that one in state=."
            )


class FrozenWeights(TorchDispatchMode, Watch):
    def __init__(self, snapshot: Snapshot) -> None:
        TorchDispatchMode.__init__(self)
        Watch.__init__(self, snapshot)
        self._watching = snapshot.exits.enter_context(contextlib.ExitStack())
        self._unsaved: dict[int, list[_Weight]] = {}
        self._is_on = False

    def takes(self, tensor: torch.Tensor) -> bool:
        """Whether the values of `tensor` are now in this one's care."""
        if tensor.requires_grad or not has_plain_storage(tensor) or tensor.is_quantized:
            return False
        if not self.is_worth_leaving_out(min(tensor.nbytes, tensor.untyped_storage().nbytes())):
            return False
        weight = _Weight(tensor)
        self._unsaved.setdefault(storage_key(tensor), []).append(weight)
        self.snapshot.on_restore(weight.restore)
        return True

    def start(self) -> None:
        if self._unsaved:
            # Compiled code would escape the watch, or be run eagerly under it. This error ends the watch instead.
            self._watching.enter_context(torch.compiler.set_stance("fail_on_recompile"))
            self._watching.enter_context(self)
            self._is_on = True

    def after_step(self) -> None:
        for key, weights in list(self._unsaved.items()):
            if any(weight.was_replaced for weight in weights):
                self._save(key)

    def stop(self) -> bool:
        was_on, self._is_on = self._is_on, False
        self._watching.close()
        for key in list(self._unsaved):
            self._save(key)
        return was_on

    def _save(self, key: int) -> None:
        for weight in self._unsaved.get(key, ()):
            weight.save(self.snapshot.stash)
        self._unsaved.pop(key, None)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for key in storages_written_by(func, args, kwargs or {}):
            self._save(key)
        return func(*args, **(kwargs or {}))
