"""Some rows of a batch, which can be split further."""

from __future__ import annotations

import abc
import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any

from batchfit._core.errors import InputError
from batchfit._data import batches
from batchfit._data.nodes import Batch

SplitBatch = Callable[[Any, int], Iterable[Any]]


class Part(abc.ABC):
    rows: int
    #: Where in the batch its rows are, if the batch's parts do not follow its order.
    places: list[int] | None = None
    #: What to do if a step fails on a part, but not for lack of memory.
    advice = "If its rows are not along the first axis of every array, pass split_batch=."

    @property
    @abc.abstractmethod
    def batch(self) -> Any:
        """These rows as a step takes them."""

    @abc.abstractmethod
    def split(self, count: int) -> list[Part]:
        """About `count` parts of about one size, in order."""

    @abc.abstractmethod
    def chunks(self, rows: int) -> list[Part]:
        """Parts of that many rows, in order. The last has what is left."""

    def unevenly(self) -> list[Part]:
        """Two pieces. Equal ones would hide a wrong weighting."""
        return self.chunks(self.rows - max(1, (self.rows + 1) // 3))

    def with_a_neighbour(self, batch: Part) -> Part:
        """Two rows of `batch`, with this single one among them if that can be had."""
        return batch.chunks(2)[0]

    def samples(self, count: int) -> list[Part]:
        """Parts of the size that `split` gives, among which any two neighbouring rows meet, if that can be had."""
        return self.split(count)

    @property
    def as_drawn(self) -> list[Part]:
        """The batches that the trainer has drawn for it."""
        return [self]

    @functools.cached_property
    def load(self) -> float:
        """How many of the longest rows this part counts for."""
        return self.rows

    @functools.cached_property
    def weight(self) -> int:
        return max(self.rows, batches.weight_of(self.batch))


class Uncut(Part):
    """A batch that must stay in one piece."""

    def __init__(self, batch: Batch, reason: str) -> None:
        self._batch, self.reason, self.rows = batch, reason, 1
        with contextlib.suppress(batches.CannotSplitError):
            self.rows = batches.rows_of(batch)

    @property
    def batch(self) -> Any:
        return self._batch

    def split(self, count: int) -> list[Part]:
        return [self]

    def chunks(self, rows: int) -> list[Part]:
        return [self]


def split_by_user(batch: Batch, split_batch: SplitBatch) -> Part:
    return _SplitByUser(batch, split_batch)


class Slice(Part):
    """It is cut only when it is needed, since some frameworks copy."""

    def __init__(self, whole: Any, all_rows: int, start: int, stop: int) -> None:
        self._whole, self._all_rows, self._start, self.rows = whole, all_rows, start, stop - start

    @classmethod
    def of(cls, batch: Batch) -> Slice:
        rows = batches.rows_of(batch)
        return cls(batch, rows, 0, rows)

    @property
    def batch(self) -> Any:
        if self.rows == self._all_rows:
            return self._whole
        return batches.cut(self._whole, self._all_rows, self._start, self._start + self.rows)

    def split(self, count: int) -> list[Part]:
        count = min(count, self.rows)
        edges = [self._start + math.ceil(self.rows * place / count) for place in range(count + 1)]
        return self._between(edges)

    def chunks(self, rows: int) -> list[Part]:
        return self._between([*range(self._start, self._start + self.rows, rows), self._start + self.rows])

    def _between(self, edges: Iterable[int]) -> list[Part]:
        return [type(self)(self._whole, self._all_rows, start, stop) for start, stop in itertools.pairwise(edges)]

    def with_a_neighbour(self, batch: Part) -> Part:
        start = min(self._start, self._all_rows - 2)
        return self._between([start, start + 2])[0]

    def samples(self, count: int) -> list[Part]:
        parts = self.split(count)
        middles = [
            stop - part.rows // 2 for part, stop in zip(parts, itertools.accumulate(p.rows for p in parts), strict=True)
        ]
        return [*parts, *self._between(self._start + middle for middle in middles)]


class _SplitByUser(Part):
    advice = "Check that the step can take the parts that your split_batch makes."

    def __init__(self, batch: Batch, split_batch: SplitBatch) -> None:
        self._batch, self._split_batch = batch, split_batch
        self.rows = sum(1 for _ in split_batch(batch, 1))
        if not self.rows:
            raise InputError("split_batch(batch, 1) gave no parts. It must return parts of at most that many rows.")

    @property
    def batch(self) -> Any:
        return self._batch

    def split(self, count: int) -> list[Part]:
        return self.chunks(math.ceil(self.rows / count))

    def chunks(self, rows: int) -> list[Part]:
        parts = [_SplitByUser(batch, self._split_batch) for batch in self._split_batch(self._batch, rows)]
        sizes = [part.rows for part in parts]
        if sum(sizes) != self.rows or max(sizes) > rows:
            raise InputError(
                f"split_batch(batch, {rows}) cut {self.rows:,} rows into parts of {sizes}. "
                f"It must keep every row, in parts of at most {rows}."
            )
        return list(parts)


class Together(Part):
    """The batches of several loaders, which one step gets at once. They may differ in their number of rows."""

    def __init__(self, members: list[Part], put_together: Callable[[list[Any]], Any]) -> None:
        self._members, self._put_together = members, put_together
        self.rows = min(member.rows for member in members)

    @property
    def batch(self) -> Any:
        return self._put_together([member.batch for member in self._members])

    def split(self, count: int) -> list[Part]:
        return self._of_columns([member.split(min(count, self.rows)) for member in self._members])

    def chunks(self, rows: int) -> list[Part]:
        return self._of_columns([member.chunks(math.ceil(rows * member.rows / self.rows)) for member in self._members])

    def _of_columns(self, columns: list[list[Part]]) -> list[Part]:
        if len(set(map(len, columns))) > 1:
            return self.split(max(map(len, columns)))
        return [Together(list(members), self._put_together) for members in zip(*columns, strict=True)]
