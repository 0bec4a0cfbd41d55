"""Resizes data that comes in ready-made batches: a `PyDataset` or a generator."""

import copy
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import keras
import numpy as np

from batchfit._core.errors import InputError
from batchfit._data import batches

_FIX = "Give it a `batch_size` attribute that its length and its batches follow."


def _join(parts: Sequence[Any], start: int, stop: int) -> Any:
    def join(*leaves: Any) -> Any:
        return None if leaves[0] is None else np.concatenate(list(map(batches.as_numpy, leaves)))[start:stop]

    return keras.tree.map_structure(join, *parts)


def _shapes(batch: Any) -> list[tuple[int, ...]]:
    return [tuple(leaf.shape[1:]) for leaf in batches.leaves(batch) if batches.is_array(leaf)]


def require_one_shape(sampled: Sequence[Any], what: str, fix: str) -> None:
    if any(_shapes(batch) != _shapes(sampled[0]) for batch in sampled):
        raise InputError(
            f"{what} cannot be resized: its batches differ in shape, and batchfit cannot know how to pad them. {fix}"
        )


def regroup(stream: Iterable[Any], size: int) -> Iterator[Any]:
    """The same rows in the same order. Where the shape changes, a batch ends short."""
    waiting: list[Any] = []
    rows = 0
    for batch in stream:
        if waiting and _shapes(batch) != _shapes(waiting[0]):
            yield _join(waiting, 0, rows)
            waiting, rows = [], 0
        # A generator may fill the same buffers again.
        waiting.append(_join([batch], 0, count := batches.rows_in(batch)))
        rows += count
        while rows >= size:
            yield _join(waiting, 0, size)
            waiting, rows = [_join(waiting, size, rows)] if rows > size else [], rows - size
    if waiting:
        yield _join(waiting, 0, rows)


class Regrouped(keras.utils.PyDataset):
    """A view of a dataset's rows in batches of another size."""

    def __init__(self, inner: Any, inner_size: int, rows: int | None, size: int) -> None:
        super().__init__(inner.workers, inner.use_multiprocessing, inner.max_queue_size)
        self.inner, self._inner_size, self._rows, self.batch_size = inner, inner_size, rows, size

    @property
    def num_batches(self) -> int | None:
        return self._rows and math.ceil(self._rows / self.batch_size)

    def __len__(self) -> int:
        if self.num_batches is None:
            raise TypeError("an endless PyDataset has no length")
        return self.num_batches

    def __getitem__(self, index: int) -> Any:
        start = index * self.batch_size
        stop = min(start + self.batch_size, self._rows or math.inf)
        if start >= stop:
            raise IndexError(index)
        first, last = start // self._inner_size, math.ceil(stop / self._inner_size)
        parts = [self.inner[inner_index] for inner_index in range(first, last)]
        if any(batches.rows_in(part) != self._inner_size for part in parts[:-1]):
            raise _uneven(self.inner)
        return _join(parts, start - first * self._inner_size, int(stop) - first * self._inner_size)

    def on_epoch_begin(self) -> None:
        self.inner.on_epoch_begin()

    def on_epoch_end(self) -> None:
        self.inner.on_epoch_end()


def _uneven(dataset: Any) -> InputError:
    return InputError(f"{type(dataset).__name__} cannot be resized: its batches differ in their number of rows. {_FIX}")


class Resizer:
    """Sets a PyDataset's `batch_size` on a copy where that works, and regroups its rows where it does not."""

    def __init__(self, dataset: Any) -> None:
        self._dataset, count = dataset, dataset.num_batches
        if count == 0:
            raise InputError(f"{type(dataset).__name__} has no batches. Give it at least one.")
        self.sampled = [dataset[index] for index in range(min(count or 4, 4))]
        self.batch_size = batches.rows_in(self.sampled[0])
        self.rows = count and (count - 1) * self.batch_size + batches.rows_in(dataset[count - 1])
        self.follows_attribute = self._follows_attribute()
        if not self.follows_attribute:
            if any(batches.rows_in(batch) != self.batch_size for batch in self.sampled[:-1]):
                raise _uneven(dataset)
            self.require_one_shape(self.sampled)

    def require_one_shape(self, sampled: Sequence[Any]) -> None:
        require_one_shape(sampled, type(self._dataset).__name__, _FIX)

    def _with_size(self, size: int) -> Any:
        clone = copy.copy(self._dataset)
        clone.batch_size = size
        return clone

    def _follows_attribute(self) -> bool:
        if not isinstance(vars(self._dataset).get("batch_size"), int):
            return False
        probe = self._with_size(size := 3 if self.batch_size == 2 else 2)
        if batches.rows_in(probe[0]) != size:
            return False
        # A length that was worked out in the constructor would lose rows.
        most = math.ceil(((self.rows or 0) + self.batch_size) / size)
        return not self.rows or self.rows // size <= probe.num_batches <= most

    def resized(self, size: int) -> Any:
        if self.follows_attribute:
            return self._with_size(size)
        return Regrouped(self._dataset, self.batch_size, self.rows, size)


def replayed(drawn: list[Any], rest: Iterator[Any]) -> Iterator[Any]:
    """Lets go of each drawn batch as it is read."""
    drawn.reverse()
    return itertools.chain((drawn.pop() for _ in range(len(drawn))), rest)
