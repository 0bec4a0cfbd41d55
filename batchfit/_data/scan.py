"""Scans padded or ragged data for the rows that make the largest batch."""

import itertools
import math
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from batchfit._core.progress import Progress
from batchfit._data.nodes import Batch, is_array, leaves

READ_FROM_A_STREAM = "the data did not start over: if it is a stream, the rows read here are gone from it"
SCAN_SECONDS = 30.0
#: Data of unknown length may be endless.
UNKNOWN_LENGTH_ROWS, UNKNOWN_LENGTH_SECONDS = 65_536, 10.0
#: What is drawn from a stream that cannot start over has to be kept until training reads it.
ONE_SHOT_BYTES = 256 << 20


def is_text(array: Any) -> bool:
    name = str(getattr(getattr(array, "dtype", None), "name", ""))
    if name == "object":
        return isinstance(np.asarray(array[:1]).flat[0], str | bytes)
    return name.startswith(("str", "bytes"))


def holds_prose(row: Any) -> bool:
    """Whether it has text that the step may tokenise. A file's name beside its image is not that."""
    found = leaves(row)
    columns = [leaf for leaf in found if isinstance(leaf, list | tuple) or (is_array(leaf) and is_text(leaf))]
    texts = [value for value in itertools.chain(found, *columns) if isinstance(value, str)]
    return any(" " in text for text in texts) or (bool(texts) and not any(map(is_array, found)))


def extents(batch: Batch) -> list[int]:
    """Every length in a batch other than its number of rows."""
    found: list[int] = []
    for leaf in leaves(batch):
        if hasattr(leaf, "bounding_shape"):  # ragged
            found += [int(length) for length in leaf.bounding_shape()[1:]]
        elif is_array(leaf):
            found += [int(length) for length in leaf.shape[1:]]
            if is_text(leaf):
                found.append(max(map(len, np.asarray(leaf).flat)))
    return found


def row_extents(row: Any, depth: int = 2) -> list[int]:
    """Every length in something that has no batch axis."""
    found: list[int] = []
    for leaf in leaves(row):
        if is_array(leaf):
            found += [int(length) for length in leaf.shape]
        elif isinstance(leaf, str | bytes | list | tuple):
            found.append(max([len(leaf), *(len(item) for item in leaf if isinstance(item, str | bytes))]))
        elif hasattr(leaf, "to_dict"):  # a graph
            found += row_extents(leaf.to_dict())
        elif depth and hasattr(leaf, "__dict__"):  # a batch class of the user's
            found += row_extents(vars(leaf), depth - 1)
    return found


class LongestRows:
    """Keeps, for each length, the item in which it is largest: padding gives a batch all of those at once."""

    def __init__(self) -> None:
        self._best: dict[int, tuple[tuple[int, int], Any]] = {}
        self._first: list[int] | None = None
        #: Whether any two items differed.
        self.vary = False

    def offer(self, item: Any, lengths: list[int]) -> None:
        self._first = lengths if self._first is None else self._first
        self.vary = self.vary or lengths != self._first
        total = sum(lengths)
        for position, length in enumerate([total, *lengths]):
            # Ties go to the larger item, so that one item wins wherever it can.
            if position not in self._best or (length, total) > self._best[position][0]:
                self._best[position] = ((length, total), item)

    def items(self) -> list[Any]:
        """The largest over all comes first."""
        return list({id(item): item for _, item in self._best.values()}.values())


def spread_over(count: int) -> Iterator[int]:
    """Every index once, both ends first, so that a scan which stops early has not seen one corner only."""
    stride = next(length for length in range(max(1, int(count * 0.618)), count + 2) if math.gcd(length, count) == 1)
    yield from {0: None, count - 1: None}
    yield from (index for step in range(count) if (index := step * stride % count) not in (0, count - 1))


@dataclass
class Scan:
    """Bounds a scan of the data, shows its progress, and says afterwards how much it saw."""

    progress: Progress
    what: str
    #: False where the user has given the longest rows, or the epoch's length.
    needs_longest: bool = True
    needs_length: bool = True
    #: The batches of an epoch, where the user has given that.
    epoch_batches: int | None = None
    #: False where the user can make the data anew at another size, so that batchfit need not resize it.
    must_resize: bool = True
    total: int | None = None
    #: Set for a stream that cannot start over.
    kept_bytes_per_row: float = 0
    seen: int = 0
    complete: bool = False

    def over(self, chunks: Iterable[tuple[Any, int]]) -> Iterator[Any]:
        """Yields the item of each (item, rows that it stands for) while there is time."""
        deadline = time.monotonic() + (SCAN_SECONDS if self.total else UNKNOWN_LENGTH_SECONDS)
        most = self.total or UNKNOWN_LENGTH_ROWS
        for item, rows in chunks:
            self.seen += rows
            yield item
            self.progress.busy(f"scanning the {self.what} rows: {self._share()}")
            kept = self.seen * self.kept_bytes_per_row
            if self.seen >= most or kept > ONE_SHOT_BYTES or time.monotonic() > deadline:
                self.complete = self.seen == self.total
                return
        self.complete = True

    @property
    def rows(self) -> int | None:
        return self.total or (self.seen if self.complete else None)

    @property
    def rows_at_least(self) -> int | None:
        return None if self.rows else self.seen

    def _share(self) -> str:
        return f"{self.seen:,} of {self.total:,}" if self.total else f"{self.seen:,}"

    def notes(self, vary: bool) -> tuple[str, ...]:
        if self.complete:
            return (f"sized for the longest of all {self.seen:,} {self.what} rows",) if vary else ()
        advice = "if longer ones may follow, pass a batch of them as sample="
        return (f"sized for the longest of {self._share()} {self.what} rows; {advice}",)
