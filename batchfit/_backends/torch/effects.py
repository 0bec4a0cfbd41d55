"""What a step does beside giving its loss and outputs. A cut changes the number and the order of those effects."""

import contextlib
import math
import queue
import re
import socket
import sys
from collections.abc import Hashable, Iterator, Mapping
from types import FrameType
from typing import Any

import torch

from batchfit._backends.torch.frozen import has_plain_storage, storage_key, storages_written_by
from batchfit._backends.torch.rehearsal import EagerMode, tensors_in
from batchfit._backends.torch.restore_point import RestorePoint
from batchfit._data.nodes import node_of, shape_of
from batchfit._recovery.probe import CannotTellError, Seen
from batchfit._recovery.work import DoesNotAddUpError

_WRITES_FOR_ITSELF = re.compile(r"importlib|logging|warnings")
#: Experiment trackers hand their numbers to a thread or a process through one of these.
_QUEUES = ("queue", "multiprocessing.queues")


class _WritesError(BaseException):
    """No handler of the step's is to catch it."""


def _writes_or_sends(frame: FrameType, event: str, function: Any) -> bool:
    if event == "call":
        return frame.f_code.co_name == "put" and frame.f_globals.get("__name__") in _QUEUES
    if event != "c_call":
        return False
    is_a_channel = isinstance(function.__self__, socket.socket | queue.SimpleQueue)
    return is_a_channel or function.__name__.startswith(("write", "print", "tofile"))


def _stop_writes(frame: FrameType, event: str, function: Any) -> None:
    if _writes_or_sends(frame, event, function):
        callers: Any = frame
        while callers and not _WRITES_FOR_ITSELF.search(callers.f_globals.get("__name__") or ""):
            callers = callers.f_back
        if callers is None:
            raise _WritesError("a file, a queue or a socket")


class _OnlyItsOwnTensors(EagerMode):
    """Stops a write to a tensor that is older than the pass, unless it is one of `saved`."""

    def __init__(self, saved: list[Any]) -> None:
        super().__init__()
        self._writable = set(map(storage_key, saved))

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if hasattr(operation, "_schema") and not self._writable.issuperset(
            storages_written_by(operation, args, kwargs)
        ):
            raise _WritesError("its batch, or a tensor that it keeps")
        output = operation(*args, **kwargs)
        made = set(map(storage_key, filter(has_plain_storage, tensors_in(output))))
        if operation is not torch.ops.aten.lift_fresh.default:
            made -= set(map(storage_key, filter(has_plain_storage, tensors_in((args, kwargs)))))
        self._writable |= made
        return output


@contextlib.contextmanager
def without_lasting_writes(start: RestorePoint) -> Iterator[None]:
    """Stops the step before it writes what `start` could not take back."""
    if sys.getprofile():
        raise CannotTellError("a profiler is running")
    arrays = [array for array in start.arrays if array.flags.writeable]
    for array in arrays:
        array.flags.writeable = False
    try:
        with _OnlyItsOwnTensors(start.small_tensors):
            sys.setprofile(_stop_writes)
            yield
    except _WritesError as target:
        raise DoesNotAddUpError(f"the step writes to {target}") from None
    finally:
        sys.setprofile(None)
        for array in sorted(arrays, key=lambda array: array.base is not None):  # a view needs its base to be writable
            array.flags.writeable = True


def are_same_totals(totals: Mapping[Hashable, Any], others: Mapping[Hashable, Any], tolerance: float) -> bool:
    """Whether two `RestorePoint.effects` agree. Only numbers that end the same may change, as metric counts do."""

    def is_same(one: Any, other: Any) -> bool:
        if torch.is_tensor(one) and torch.is_tensor(other):
            is_alike = (one.shape, one.dtype) == (other.shape, other.dtype)
            return is_alike and torch.allclose(one, other, tolerance if one.is_floating_point() else 0, 0)
        are_numbers = isinstance(one, int | float) and isinstance(other, int | float)
        return are_numbers and math.isclose(one, other, rel_tol=tolerance if isinstance(one, float) else 0)

    return totals.keys() == others.keys() and all(is_same(value, others[key]) for key, value in totals.items())


def outline_of(value: Any, rows: int | None) -> Hashable:
    """A value's names and shapes, whatever its number of rows."""
    if (shape := shape_of(value)) is not None:
        return ("rows", *shape[1:]) if shape[:1] == (rows,) else shape
    if isinstance(value, list) and len(value) == rows:
        return "rows"
    node = node_of(value)
    return node and (tuple(node.names or ()), *(outline_of(child, rows) for child in node.children))


class Watch:
    """Holds the parts of one batch to what the checks have seen. It raises `DoesNotAddUpError`."""

    def __init__(self, seen: Seen, start: RestorePoint) -> None:
        self.seen, self.start = seen, start

    def require_known_outputs(self, results: Any, rows: int) -> None:
        if self.seen.outlines.isdisjoint(outline_of(results, count) for count in (rows, None)):
            raise DoesNotAddUpError("the step gives other outputs or logs than were checked")

    def require_known_effects(self) -> None:
        if not self.seen.effects.issuperset(self.start.effects(waits=False)):
            raise DoesNotAddUpError("the step keeps something that it did not when it was checked")
