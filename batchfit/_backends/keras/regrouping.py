"""Cuts the batches of a `PyDataset` or a generator into batches of another size."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import keras
import numpy as np

from batchfit._core.errors import InputError
from batchfit._data import array_ops, batches
from batchfit._data.layout import row_shapes


def _join(parts: Sequence[Any], start: int, stop: int | None) -> Any:
    def join(*leaves: Any) -> Any:
        return None if leaves[0] is None else np.concatenate(list(map(array_ops.as_numpy, leaves)))[start:stop]

    return keras.tree.map_structure(join, *parts)


def regroup(stream: Iterable[Any], size: int) -> Iterator[Any]:
    """The same rows in the same order. Where the shape changes, a batch ends short."""
    waiting: list[Any] = []
    rows = 0
    for batch in stream:
        if waiting and row_shapes(batch) != row_shapes(waiting[0]):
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
        self.inner, self._inner_size, self.batch_size = inner, inner_size, size
        self._counted = (inner.num_batches, rows)

    @property
    def _rows(self) -> int | None:
        if (count := self.inner.num_batches) != self._counted[0]:  # the user has changed the data between epochs
            self._counted = (count, rows_of(self.inner, self._inner_size))
        return self._counted[1]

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
        # Each is copied before the next is asked for, since a data set may fill the same buffers again.
        parts = [_join([self.inner[inner_index]], 0, None) for inner_index in range(first, last)]
        if any(batches.rows_in(part) != self._inner_size for part in parts[:-1]):
            raise InputError(
                f"A batch of {type(self.inner).__name__} has another number of rows than those that batchfit saw, "
                "so it cannot be resized. Give it a `batch_size` attribute that its length and its batches follow."
            )
        return _join(parts, start - first * self._inner_size, int(stop) - first * self._inner_size)

    def on_epoch_begin(self) -> None:
        self.inner.on_epoch_begin()

    def on_epoch_end(self) -> None:
        self.inner.on_epoch_end()


def rows_of(dataset: Any, size: int) -> int | None:
    """The rows in a PyDataset whose batches have `size` rows, except for the last."""
    count = dataset.num_batches
    return count and (count - 1) * size + batches.rows_in(dataset[count - 1])


def replayed(drawn: list[Any], rest: Iterator[Any]) -> Iterator[Any]:
    """Lets go of each drawn batch as it is read."""
    drawn.reverse()
    yield from itertools.chain((drawn.pop() for _ in range(len(drawn))), rest)
