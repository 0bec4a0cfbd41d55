"""Keeps a batch as it came, since a step may change it (`batch.pop("labels")`, `x /= 255`) before it fails."""

import contextlib
import copy
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from batchfit._data.nodes import Batch, is_array_or_column, is_plain_column, map_leaves, shape_of
from batchfit._trial.objects import CONTAINERS, Undo, shallow_restorer, values_of


@functools.singledispatch
def copied(array: Any) -> Any:
    """Frameworks register the arrays that can be written to. Any other is returned as it is."""
    return array


copied.register(np.ndarray, np.ndarray.copy)


@functools.singledispatch
def writes_to(array: Any) -> int | None:
    """How often it has been written to, where the framework counts that."""
    return None


@functools.singledispatch
def write(array: Any, values: Any) -> None:
    array[...] = values


def fresh(batch: Batch) -> Any:
    """A copy for a step to do with as it likes."""
    return map_leaves(
        lambda leaf: copy.copy(leaf) if is_plain_column(leaf) else copied(leaf), batch, is_leaf=is_array_or_column
    )


def _parts_of(value: Any) -> Iterator[Any]:
    """A batch's arrays and plain containers. No constructor is called, as this is done at each step."""
    if isinstance(value, (*CONTAINERS, tuple)):
        yield value
        children = () if is_plain_column(value) else value if isinstance(value, tuple) else values_of(value)
        for child in children:
            yield from _parts_of(child)
    elif shape_of(value) is not None:
        yield value
    elif isinstance(value, Mapping) or hasattr(value, "__dataclass_fields__"):
        yield from _parts_of(getattr(value, "__dict__", None))


class Keeper:
    """Arrays are copied only for a step that has been seen to write to them, or where only a copy can show that."""

    def __init__(self) -> None:
        self._step_writes, self._is_first = False, True
        self._restorers: list[Undo] = []
        self._copies: list[tuple[Any, Any]] = []
        self._counts: list[tuple[Any, int | None]] = []

    @contextlib.contextmanager
    def keeping(self, batch: Batch) -> Iterator[None]:
        self._forget()
        for part in _parts_of(batch):
            if isinstance(part, CONTAINERS):
                self._restorers.append(shallow_restorer(part))
            elif not isinstance(part, tuple):
                self._keep_array(part)
        yield
        if not self._step_writes:
            self._step_writes = self._was_written() or any(_differ(array, saved) for array, saved in self._copies)
        self._is_first = False
        self._forget()

    @property
    def has_seen_writes(self) -> bool:
        return self._step_writes

    def _keep_array(self, array: Any) -> None:
        count = writes_to(array)
        if not (self._step_writes or (self._is_first and count is None)):
            self._counts.append((array, count))
        elif (saved := copied(array)) is not array:
            self._copies.append((array, saved))

    def _was_written(self) -> bool:
        return any(writes_to(array) != count for array, count in self._counts)

    def put_back(self) -> bool:
        """Restores the batch after a failed step. False if that wrote to an array of which there is no copy."""
        is_intact = not self._was_written()
        for restore in self._restorers:
            restore()
        for array, saved in self._copies:
            if _differ(array, saved):
                write(array, saved)
        self._forget()
        return is_intact

    def _forget(self) -> None:
        self._restorers, self._copies, self._counts = [], [], []


def _differ(array: Any, saved: Any) -> bool:
    return bool(((array != saved) & ((array == array) | (saved == saved))).any())  # NaN differs from itself
