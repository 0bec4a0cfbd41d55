"""Dispatch modes for passes that batchfit runs only to look at them. They run eagerly, and make no update."""

import contextlib
import weakref
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import optree
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from batchfit._backends.torch import collectives
from batchfit._backends.torch.frozen import has_plain_storage, storage_key, storages_written_by
from batchfit._recovery.probe import tolerance_for

_DROPOUT_ARGUMENTS = ("dropout_p", "dropout")


class EagerMode(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # it would be imported for this, which takes seconds

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or Dynamo would leave the frames that it meets here uncompiled for good


def tensors_in(value: Any) -> list[Any]:
    """The tensors among an op's arguments or results. `_data/nodes.py` walks what the user's code nests."""
    return [leaf for leaf in optree.tree_leaves(value) if isinstance(leaf, torch.Tensor)]


class WithoutDropout(EagerMode):
    """The modules stay in training mode, and so on their path. It notes the precision, and what else is random."""

    def __init__(self) -> None:
        super().__init__()
        self._epsilon, self.has_float16 = 0.0, False
        #: The most numbers that any other random op has drawn.
        self.most_drawn = 0

    @property
    def tolerance(self) -> float:
        return tolerance_for(self._epsilon)

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not hasattr(operation, "_schema"):
            return operation(*args, **kwargs)
        if operation is torch.ops.aten.bernoulli_.float:  # its caller divides by the probability
            return args[0].fill_(args[1] if len(args) > 1 else 0.5) if args[0].is_floating_point() else args[0].fill_(1)
        if operation is torch.ops.aten.native_dropout.default:
            return args[0].clone(), torch.ones_like(args[0], dtype=torch.bool)
        names = [argument.name for argument in operation._schema.arguments]
        if has_dropout := not set(names).isdisjoint(_DROPOUT_ARGUMENTS):
            args = [0.0 if name in _DROPOUT_ARGUMENTS else value for name, value in zip(names, args, strict=False)]
            kwargs = {name: 0.0 if name in _DROPOUT_ARGUMENTS else value for name, value in kwargs.items()}
        output = operation(*args, **kwargs)
        # Under inference mode a dropout that is off arrives here whole.
        is_off = "train" in names and not dict(zip(names, args, strict=False), **kwargs).get("train", True)
        if torch.Tag.nondeterministic_seeded in operation.tags and not (has_dropout or is_off):
            self.most_drawn = max(self.most_drawn, *(tensor.numel() for tensor in tensors_in(output)), 1)
        if isinstance(output, torch.Tensor) and output.is_floating_point() and output.ndim:
            self.has_float16 |= output.dtype is torch.float16
            # A GPU may multiply float32 with the ten bits of TF32.
            may_be_tf32 = output.is_cuda and output.dtype is torch.float32
            self._epsilon = max(self._epsilon, torch.finfo(torch.float16 if may_be_tf32 else output.dtype).eps)
        return output


class WeightsKept(EagerMode):
    """Copies a weight before the first op that writes to it, as a step that averages a teacher does."""

    def __init__(self, weights: Iterable[Any]) -> None:
        super().__init__()
        self._data = {weight: weight.data for weight in weights if has_plain_storage(weight)}
        self._by_storage: dict[int, list[Any]] = {}
        for data in self._data.values():
            self._by_storage.setdefault(storage_key(data), []).append(data)
        self._saved: dict[int, list[Any]] = {}
        self._writes = 0
        self._at_first = self.stamp(self._data)

    def stamp(self, weights: Iterable[Any]) -> Hashable:
        """It changes when any weight is written to, or one of these is given other `data`, which is no op."""
        return self._writes, *(storage_key(weight) for weight in weights if weight in self._data)

    @property
    def were_written(self) -> bool:
        return self.stamp(self._data) != self._at_first

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if hasattr(operation, "_schema"):
            if collectives.is_collective(operation) and collectives.are_refused():
                raise collectives.TalksToRanksError(operation.__name__)
            for key in self._by_storage.keys() & storages_written_by(operation, args, kwargs):
                self._writes += 1
                if key not in self._saved:
                    self._saved[key] = [data.to("cpu", copy=True) for data in self._by_storage[key]]
        return operation(*args, **kwargs)

    def put_back(self) -> bool:
        """Whether their values had changed, beyond rounding."""
        have_moved = False
        for weight, data in self._data.items():
            if storage_key(weight) != storage_key(data):
                have_moved |= _differ(weight.data, data)
                weight.data = data
        for key, copies in self._saved.items():
            for data, saved in zip(self._by_storage[key], copies, strict=True):
                have_moved |= _differ(data.cpu(), saved)
                data.copy_(saved)
        return have_moved


def _differ(now: Any, before: Any) -> bool:
    rounding = 4 * torch.finfo(now.dtype).eps if now.is_floating_point() else 0
    return now.shape != before.shape or not torch.allclose(now, before.to(now.dtype), rtol=rounding, atol=0)


class Made(EagerMode):
    """Follows the tensors that are made, to see whether any outlives a call. It refuses collectives."""

    def __init__(self) -> None:
        super().__init__()
        self._tensors: list[weakref.ref[Any]] = []

    def are_alive(self) -> bool:
        return any(reference() is not None for reference in self._tensors)

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if hasattr(operation, "_schema") and collectives.is_collective(operation):
            raise collectives.TalksToRanksError(operation.__name__)
        output = operation(*args, **(kwargs or {}))
        given = set(map(id, tensors_in((args, kwargs))))
        self._tensors += [weakref.ref(tensor) for tensor in tensors_in(output) if id(tensor) not in given]
        return output


@contextlib.contextmanager
def without_cached_casts() -> Iterator[None]:
    """Autocast would serve the weights that it casts here, without their graph, to the real pass."""
    was_on = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_on)
        torch.clear_autocast_cache()
