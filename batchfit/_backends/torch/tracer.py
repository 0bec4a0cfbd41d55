"""Follows every tensor that a step makes, op by op. Works on any device, `meta` included."""

import collections
import dataclasses
import math
import weakref
from collections.abc import Hashable
from typing import Any, Self

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from batchfit._backends.torch.rehearsal import tensors_in
from batchfit._backends.torch.sharding import local_shard
from batchfit._trial.device import TracedTensor
from batchfit._trial.frames import Layers, place_of_caller

#: Past so many tensors, runs of them share one record, and the runs grow longer: a step may make millions.
_MOST_RECORDS = 4096


class Tracer(TorchDispatchMode):
    """`existing` are the tensors from before the step, so that their release is seen too.

    It cannot see the workspace inside a kernel. With `layers` it also lists each tensor, and where it was made.
    """

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # traced steps run eagerly, and importing it would be taken for their memory

    def __init__(self, device: Any, existing: list[Any], layers: Layers | None = None) -> None:
        super().__init__()
        self._device, self._layers = device, layers
        self._calls: collections.Counter[str] = collections.Counter()
        self._watched: dict[int, weakref.ref[Any]] = {}
        self._bytes: dict[int, int] = {}
        self._forward_places: dict[int, str] = {}
        self._clock = 0
        self.ops = self.live = self.allocated = 0
        #: Bytes alive after each operation that made a tensor.
        self.peak_by_op: dict[Hashable, int] = {}
        self.made: list[TracedTensor] = []
        #: The bytes of the tensor that each of those operations made.
        self.tensors: dict[Hashable, int] = {}
        for tensor in existing:
            self._watch(tensor, None)
        self.live_at_start = self.live

    def __enter__(self) -> Self:
        # FSDP gathers and frees weights by resizing their storage, which is no op.
        self._resize = resize = torch.UntypedStorage.resize_

        def noted_resize(storage: Any, nbytes: int) -> Any:
            resized = resize(storage, nbytes)
            if storage.device == self._device:
                self._count(storage, None)
            return resized

        torch.UntypedStorage.resize_ = noted_resize
        return super().__enter__()

    def __exit__(self, *raised: Any) -> None:
        torch.UntypedStorage.resize_ = self._resize
        super().__exit__(*raised)
        self._watched.clear()  # each refers back to the tracer, and would wait for the collector

    def _watch(self, tensor: torch.Tensor, index: int | None) -> bool:
        """Count a tensor's storage, unless it is counted already."""
        if not isinstance(tensor, torch.Tensor) or tensor.device != self._device or tensor.layout != torch.strided:
            return False
        return self._count(tensor.untyped_storage(), index)

    def _count(self, storage: Any, index: int | None) -> bool:
        key = storage._cdata
        self.live += storage.nbytes() - self._bytes.get(key, 0)
        self._bytes[key] = storage.nbytes()
        if key in self._watched:
            return False

        def release(_: object) -> None:
            del self._watched[key]
            self.live -= self._bytes.pop(key)
            if index is not None:
                self.made[index] = dataclasses.replace(self.made[index], died=self._clock + 1)

        self._watched[key] = weakref.ref(storage, release)
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        self.ops += 1
        name = func.overloadpacket.__name__
        place = "" if self._layers is None else self._place(name)
        inputs = None
        for tensor in map(local_shard, tensors_in(output)):
            if tensor.layout != torch.strided:
                continue
            if tensor.untyped_storage()._cdata in self._watched:
                continue
            # A view of something that is not ours, such as the data set, costs nothing.
            inputs = inputs or {
                given.untyped_storage()._cdata
                for given in map(local_shard, tensors_in((args, kwargs)))
                if given.layout == torch.strided
            }
            index = None if self._layers is None else len(self.made)
            if tensor.untyped_storage()._cdata not in inputs and self._watch(tensor, index):
                self._record(name, place, tensor)
        return output

    def _record(self, operation: str, place: str, tensor: torch.Tensor) -> None:
        self._clock += 1
        self.allocated += tensor.untyped_storage().nbytes()
        self._calls[operation] += 1
        key = shared_key = (operation, self._calls[operation])
        if self._clock > _MOST_RECORDS:
            shared_key = ("later", math.isqrt(self._clock))
        self.peak_by_op[shared_key] = max(self.live, self.peak_by_op.get(shared_key, 0))
        self.tensors[shared_key] = max(tensor.untyped_storage().nbytes(), self.tensors.get(shared_key, 0))
        if self._layers is not None:
            self.made.append(TracedTensor(key, place, tuple(tensor.shape), tensor.element_size(), self._clock))

    def _place(self, operation: str) -> str:
        # The backward pass has no Python frames, but each of its nodes was numbered in the forward pass.
        if node := torch._C._current_autograd_node():
            place = self._forward_places.get(node._sequence_nr())
            return f"{place}, backward" if place else f"{operation}, backward"
        place = place_of_caller(self._layers or {})
        self._forward_places.setdefault(torch.autograd._get_sequence_nr() - 1, place)
        return f"{place}, {operation}" if place else operation
