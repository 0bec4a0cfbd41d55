"""The one description of data, whatever its kind."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import optree

from batchfit._core.errors import InputError
from batchfit._data import batches
from batchfit._data.scan import LongestRows, Scan, extents, is_text

#: Rows kept where all have one shape: enough that labels and masks are not all alike.
FIXED_SHAPE_ROWS = 8


@dataclasses.dataclass(frozen=True)
class Data:
    """`rows` and `batch_size` count all devices. `registry.data_of` makes one from anything that users train on."""

    rows: int | None = None
    batch_size: int | None = None
    drop_last: bool = False
    #: Where the length is not known: the rows that were counted before giving up.
    rows_at_least: int | None = None
    #: A few of the longest rows, as one batch. Trials repeat them, so a trial is never short and waits for nothing.
    longest: Any = None
    #: Makes a trial's batch instead, for data that puts its rows together by itself.
    collate: Callable[[int], Any] | None = None
    #: The same data at another batch size. None for what has no batches of its own.
    resized: Callable[[int], Any] | None = None
    #: Raises now if `resized` ever will.
    require_resizable: Callable[[], object] = lambda: None
    #: The data itself, if it came as whole arrays.
    arrays: Any = None
    #: Stands in for a data set that could not start over after it was scanned.
    replay: Any = None
    #: The rows of `sample=`, which is often one of the user's own batches.
    sample_rows: int | None = None
    notes: tuple[str, ...] = ()

    def batch(self, size: int) -> Any:
        """Exactly `size` of the longest rows."""
        return self.collate(size) if self.collate else batches.repeat_rows(self.longest, size)

    def batches_per_epoch(self, size: int) -> int | None:
        if self.rows is None:
            return None
        return max(1, self.rows // size) if self.drop_last else math.ceil(self.rows / size)

    def with_sample(self, sample: Any) -> Data:
        """`sample` is the worst batch, where the user knows it."""
        batch = _as_columns(sample, "sample")
        return dataclasses.replace(self, longest=batch, collate=None, sample_rows=batches.rows_in(batch, "sample"))

    def converted(self, convert: Callable[[Any], Any]) -> Data:
        """With `convert` applied to each array of the longest rows."""
        return dataclasses.replace(self, longest=batches.map_leaves(convert, self.longest))

    def with_notes(self, *notes: str) -> Data:
        return dataclasses.replace(self, notes=(*self.notes, *notes))


def _as_columns(source: Any, name: str) -> Any:
    has_frames = any(hasattr(leaf, "iloc") for leaf in batches.leaves(source))  # too large to convert as a whole
    return source if has_frames else batches.as_arrays(source, name)


def from_arrays(source: Any, name: str) -> Data:
    columns = _as_columns(source, name)
    if not batches.has_columns(columns):
        raise InputError(
            f"batchfit cannot resize {name}, a {type(source).__name__}. It takes arrays and tensors, a "
            "tf.data.Dataset, a PyDataset, a DataLoader, a Dataset in torch, or a generator in Keras."
        )
    return Data(batches.count_rows(columns, name), longest=longest_rows(columns), arrays=columns)


def _text_length(value: object) -> int:
    return len(value) if isinstance(value, str | bytes) else 0  # a column may have missing values


def longest_rows(batch: Any) -> Any:
    """Within one batch, rows differ only in ragged tensors and in text."""
    rows, lengths = batches.rows_in(batch), []
    for leaf in batches.leaves(batch):
        if hasattr(leaf, "row_lengths"):
            lengths.append(np.asarray(leaf.merge_dims(1, -1).row_lengths()))
        elif batches.is_array(leaf) and is_text(leaf):
            lengths.append(np.vectorize(_text_length)(np.asarray(leaf)).reshape(rows, -1).sum(1))
    longest = np.unique([column.argmax() for column in lengths])
    return batches.take_rows(batch, longest if lengths else np.arange(min(rows, FIXED_SHAPE_ROWS)))


def longest_batches(stream: Iterable[Any], scan: Scan) -> LongestRows:
    longest = LongestRows()
    for batch in scan.over((batch, batches.rows_in(batch)) for batch in stream):
        longest.offer(batch, extents(batch))
    return longest


def padded_to_the_longest(longest: LongestRows) -> Any:
    """A larger batch can hold the longest of every axis at once, though no batch that was seen did."""

    def widen(leaf: Any, *others: Any) -> Any:
        if isinstance(leaf, np.ndarray):
            for axis in range(1, leaf.ndim):
                leaf = leaf.take(range(max(array.shape[axis] for array in (leaf, *others))), axis, mode="wrap")
        return leaf

    return optree.tree_map(
        widen, *(batches.map_leaves(batches.as_numpy, longest_rows(batch)) for batch in longest.items())
    )
