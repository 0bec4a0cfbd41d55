"""The one description of data, whatever its kind."""

from __future__ import annotations

import dataclasses
import enum
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from batchfit._core.errors import InputError
from batchfit._data import batches, nodes
from batchfit._data.columns import as_arrays, count_rows
from batchfit._data.rows import NO_ROWS, TWICE, Rows, of_arrays, repeating


class Harm(enum.Enum):
    """What it would do to train at a size that fails the check."""

    #: More rows would be left over at an epoch's end, as they would if the user typed that size.
    REMAINDER = enum.auto()
    #: The run would go through, but would not be the one that was meant.
    MEANING = enum.auto()
    #: Batches would not come at that size.
    FAILURE = enum.auto()


class Mismatch(NamedTuple):
    reason: str
    harm: Harm = Harm.MEANING
    #: The cause is in the step, which would go as wrong on a part of a batch.
    forbids_parts: bool = False


def other_rows(size: int) -> Mismatch:
    return Mismatch(f"at {size:,} an epoch would not hold the same rows", Harm.REMAINDER)


def passes(size: int, exact: bool) -> Mismatch | None:
    """The check of data that is the same at any size."""
    return None


@dataclasses.dataclass(frozen=True)
class Data:
    """`rows` and `batch_size` count all devices. `registry.data_of` makes one from anything that users train on."""

    rows: int | None = None
    batch_size: int | None = None
    drop_last: bool = False
    #: Where the length is not known: the rows that were counted before giving up.
    rows_at_least: int | None = None
    #: It repeats for ever, and `rows` counts one round.
    is_endless: bool = False
    #: What trials are made of. They are read beforehand, so a trial is never short and waits for nothing.
    trial_rows: Rows = NO_ROWS
    #: Of a stream that has a collate function: some rows as that gets them, since they cannot be read again.
    first_rows: Sequence[Any] = ()
    #: The same data at another batch size. None for what has no batches of its own.
    resized: Callable[[int], Any] | None = None
    #: Why it keeps its own batches, if it must.
    fixed: str | None = None
    #: Looks at the data at a size. Its second argument forbids even a larger remainder under `drop_last`.
    check: Callable[[int, bool], Mismatch | None] = passes
    #: The user's objects that making a batch may change.
    source: Any = None
    #: The data itself, if it came as whole arrays.
    arrays: Any = None
    #: Stands in for a data set that could not start over after it was scanned.
    replay: Any = None
    #: The rows of `sample=`, which is often one of the user's own batches.
    sample_rows: int | None = None
    notes: tuple[str, ...] = ()

    def batch(self, size: int, draw: int = 0) -> Any:
        if draw == TWICE and not self.trial_rows.makes_twice:
            return batches.repeat_rows(self.batch(size // 2), size)
        return self.trial_rows.batch(size, draw)

    def batches_per_epoch(self, size: int) -> int | None:
        if self.rows is None:
            return None
        return max(1, self.rows // size) if self.drop_last else math.ceil(self.rows / size)

    def with_sample(self, sample: Any) -> Data:
        """`sample` is the worst batch, where the user knows it."""
        batch = _as_columns(sample, "sample")
        count = batches.rows_in(batch, "sample")
        return dataclasses.replace(self, trial_rows=repeating(batch), sample_rows=count)

    def with_batches_changed(self, change: Callable[[Any], Any]) -> Data:
        make = self.trial_rows.batch
        changed = dataclasses.replace(self.trial_rows, batch=lambda size, draw: change(make(size, draw)))
        return dataclasses.replace(self, trial_rows=changed)

    def converted(self, convert: Callable[[Any], Any]) -> Data:
        """The same data, with `convert` applied to each array of a trial's batch."""
        return self.with_batches_changed(functools.partial(nodes.map_leaves, convert))

    def with_notes(self, *notes: str) -> Data:
        return dataclasses.replace(self, notes=(*self.notes, *notes))

    def unchecked(self) -> Data:
        """The same data with any size allowed, for a search whose answer the user applies by hand."""
        return dataclasses.replace(self, fixed=None, check=passes)


def _as_columns(source: Any, name: str) -> Any:
    has_frames = any(hasattr(leaf, "iloc") for leaf in nodes.leaves(source))  # too large to convert as a whole
    return source if has_frames else as_arrays(source, name)


def from_arrays(source: Any, name: str, shuffles: bool = True) -> Data:
    columns = _as_columns(source, name)
    if not batches.has_columns(columns):
        raise InputError(
            f"batchfit cannot resize {name}, a {type(source).__name__}. It takes arrays and tensors, a "
            "tf.data.Dataset, a PyDataset, a DataLoader, a Dataset in torch, or a generator in Keras."
        )
    count = count_rows(columns, name)
    return Data(count, trial_rows=of_arrays(columns, shuffles), arrays=columns)
