"""Data that comes in ready-made batches: what trials can make of them."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Any

import numpy as np

from batchfit._backends.pool import Pool
from batchfit._core.errors import InputError
from batchfit._data import batches, layout, nodes, rows
from batchfit._data.data import Data, Mismatch
from batchfit._data.nodes import Batch
from batchfit._data.scan import LongestRows, Scan, extents, row_extents
from batchfit._trial.objects import reads_a_stream
from batchfit._trial.snapshot import Snapshot

#: Each of them runs in every trial.
_MOST_HEAVY_BATCHES = 4
#: This bounds a stream that cannot start over, and whose length is not needed.
MOST_BATCHES_DRAWN_AHEAD = 64


def size_of(batch: Batch) -> int:
    """An object that batchfit cannot look into counts as one row."""
    return batches.rows_in(batch) if batches.has_columns(batch) else 1


def counted(stream: Iterable[Any]) -> Iterator[tuple[Any, int]]:
    return ((batch, size_of(batch)) for batch in stream)


def _weights(batch: Batch) -> list[int]:
    arrays = [leaf for leaf in nodes.leaves(batch) if nodes.is_array(leaf)]
    if not arrays:
        return row_extents(batch)
    values = sum(math.prod(length or 1 for length in array.shape) for array in arrays)
    values += sum(int(lengths.sum()) for lengths in rows.row_lengths(batch))
    return [values, size_of(batch), max(extents(batch), default=0)]


class Survey:
    """What is kept of the batches that pass by."""

    def __init__(self, most_pooled: int | None = None) -> None:
        self.pool, self.longest, self._heaviest = Pool(most_pooled), LongestRows(), LongestRows()
        self.count = self.largest_size = 0
        #: The weight of each row, where rows are ragged or text.
        self._row_weights: list[Any] = []

    def see(self, stream: Iterable[Any]) -> "Survey":
        for batch, size in counted(stream):
            self.count, self.largest_size = self.count + 1, max(self.largest_size, size)
            self.pool.offer(batch, size)
            self.longest.offer(batch, extents(batch))
            self._heaviest.offer(batch, _weights(batch))
            if batches.has_columns(batch) and (lengths := rows.row_lengths(batch)):
                self._row_weights.append(np.sum(lengths, axis=0))
        return self

    def see_enough_for_trials(self, stream: Iterable[Any]) -> "Survey":
        for batch in stream:
            if self.see([batch]).pool.is_full:
                break
        return self

    def why_not_cut(self) -> str | None:
        if not batches.has_columns(self.pool.items[0]):
            return "its batches hold no arrays"
        if self.largest_size > size_of(self.pool.items[0]):
            return "its batches differ in their number of rows"
        return layout.why_not_cut(self._with_longest(self.pool.items))

    def _with_longest(self, first: Sequence[Any]) -> list[Any]:
        return list({id(batch): batch for batch in (*first, *self.longest.items(), *self._heaviest.items())}.values())

    def rows(self) -> rows.Rows:
        """The rows from which trials of any size are made."""
        kept = self._with_longest(self.pool.items)
        is_sparse = any(hasattr(leaf, "dense_shape") for leaf in nodes.leaves(kept[0]))
        if is_sparse or not layout.have_one_shape(kept) or any(layout.why_not_cut([batch]) for batch in kept):
            return rows.padded_to_the_longest(self.longest.items())
        if self._row_weights and np.ptp(epoch := np.concatenate(self._row_weights)):
            return rows.of_ragged(batches.joined(kept), epoch)
        pooled = batches.joined(self.pool.items)
        return rows.in_order(batches.rows_in(pooled), lambda places: batches.take_rows(pooled, places))

    def as_fixed(self, data: Data, reason: str) -> Data:
        """`data`, to be tried on its heaviest batches as they are."""
        size, heaviest = self.largest_size, self._heaviest.items()[:_MOST_HEAVY_BATCHES]
        scale = size / (data.batch_size or size)  # the number of batches stays
        count = data.rows and round(data.rows * scale)
        return dataclasses.replace(
            data, rows=count, batch_size=size, trial_rows=rows.as_they_are(heaviest, size), fixed=reason
        )


def regrouping_check(survey: Survey, user_size: int) -> Any:
    """The check of data whose rows keep their order at any size."""
    full = [batch for batch in survey.pool.items if size_of(batch) == user_size]
    laid_out = layout.layout_of(full)
    kept = full if laid_out else []

    def check(size: int, exact: bool) -> Mismatch | None:
        if exact or not laid_out:
            return None
        pooled, count = batches.joined(kept), user_size * len(kept)
        new_batches = [batches.take_rows(pooled, np.arange(start, start + size) % count) for start in (0, size)]
        return layout.broken_layout(laid_out, new_batches, size, laid_out_anew=False)

    return check


def _first_batches(source: Any, snapshot: Snapshot) -> tuple[list[Any], Iterator[Any], bool]:
    """What was drawn, the rest of the stream, and whether the source would start over."""
    stream = iter(source)
    drawn = list(itertools.islice(stream, 1))
    inner = getattr(source, "dataset", source)
    if isinstance(source, Iterator) or reads_a_stream(inner):
        return drawn, stream, False
    if isinstance(inner, Sized) and hasattr(inner, "__getitem__") and not isinstance(inner, Iterable):
        return drawn, stream, True
    snapshot.restore()
    stream = iter(source)
    again = list(itertools.islice(stream, 1))
    return (again, stream, True) if batches.are_equal(drawn, again) else (drawn + again, stream, False)


def from_iterable(source: Any, scan: Scan, reason: str, snapshot: Snapshot) -> Data:
    """Anything that yields batches. Its `replay` is an iterator over all of them, if it could not start over."""
    scan.progress.streams_drawn_from += 1
    drawn, stream, starts_over = _first_batches(source, snapshot)
    scan.progress.streams_drawn_from -= starts_over
    if not drawn:
        raise InputError(f"There are no batches in the {scan.what} data. Pass at least one.")
    survey, count, replay = Survey(MOST_BATCHES_DRAWN_AHEAD).see(drawn), _length_of(source), None
    if not starts_over:
        ahead, rest = itertools.tee(stream)  # what is drawn ahead waits for training
        survey.see_enough_for_trials(ahead if scan.needs_longest else ())
        replay = itertools.chain(drawn, rest)
    elif scan.needs_longest:
        size = survey.largest_size
        scan.total, scan.seen = count and count * size, size
        survey.see(scan.over((batch, size) for batch in stream))
        count = count or (survey.count if scan.complete else None)
    notes = (_not_all_seen(survey, scan),) if survey.longest.vary and survey.count != count else ()
    data = Data(count and count * survey.largest_size, survey.largest_size, source=source, replay=replay, notes=notes)
    return survey.as_fixed(data, reason)


def _not_all_seen(survey: Survey, scan: Scan) -> str:
    return f"tried on the heaviest of {survey.count:,} {scan.what} batches; if heavier may follow, pass one as sample="


def _length_of(source: Any) -> int | None:
    try:
        return len(source)
    except (TypeError, NotImplementedError):
        return None
