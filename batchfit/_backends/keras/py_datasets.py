"""A `PyDataset` at another batch size: by its `batch_size` where that is seen to work, or else regrouped."""

import contextlib
import copy
import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from batchfit._backends import registry
from batchfit._backends.keras import regrouping
from batchfit._backends.ready_made import Survey, regrouping_check, size_of
from batchfit._core.errors import InputError
from batchfit._data import array_ops, batches, layout, nodes
from batchfit._data.data import Data, Harm, Mismatch, other_rows
from batchfit._data.nodes import Batch
from batchfit._data.scan import Scan, extents, spread_over
from batchfit._data.views import view_of
from batchfit._trial.objects import reads_a_stream, shallow_restorer

#: Where each batch is taken off a stream for good.
_BATCHES_OF_A_STREAM = 4


def _labels_of(batch: Batch) -> list[Any]:
    """Copies of its narrow columns. Wide ones, such as images, are often drawn at random."""
    columns = (leaf for leaf in nodes.leaves(batch) if nodes.is_array(leaf) and len(leaf.shape) <= 2)
    return [np.array(array_ops.as_numpy(column)) for column in columns]


def _follows_its_index(dataset: Any) -> bool:
    """Whether asking for a batch twice gives the same rows. One with a cursor, or a sampler of its own, does not."""
    if reads_a_stream(dataset):
        return False
    with registry.random_state_kept(dataset) as snapshot:
        put_back = shallow_restorer(vars(dataset))
        if not (follows := batches.are_equal(_labels_of(dataset[0]), _labels_of(dataset[0]))):
            snapshot.on_restore(put_back)
    return follows


@contextlib.contextmanager
def _left_as_it_was(dataset: Any, has_cursor: bool) -> Iterator[None]:
    with registry.random_state_kept(dataset) as snapshot:
        if has_cursor:
            snapshot.on_restore(shallow_restorer(vars(dataset)))
        yield


def from_py_dataset(dataset: Any, scan: Scan | None) -> Data:
    if (count := dataset.num_batches) == 0:
        raise InputError(f"{type(dataset).__name__} has no batches. Give it at least one.")
    has_cursor = not _follows_its_index(dataset)
    with _left_as_it_was(dataset, has_cursor):
        survey = Survey(_BATCHES_OF_A_STREAM if reads_a_stream(dataset) else None)
        survey.see_enough_for_trials(dataset[index] for index in (range(count) if count else itertools.count()))
        first = survey.pool.items[0]
        data = Data(regrouping.rows_of(dataset, size_of(first)), size_of(first), is_endless=not count, source=dataset)
        # Nothing in a PyDataset declares its shapes, so only a scan can tell that no late batch is longer.
        if scan and scan.needs_longest and any(extents(first)):
            scan.total, scan.seen = data.rows, survey.count * size_of(first)
            indices = spread_over(count) if count else itertools.count()
            unseen = (index for index in indices if index >= len(survey.pool.items))
            survey.see(scan.over((dataset[index], size_of(first)) for index in unseen))
            scan.seen = min(scan.seen, data.rows or scan.seen)
            scan.complete = survey.count == count
            data = data.with_notes(*scan.notes(survey.longest.vary))
    resizer = _Resizer(dataset, data, survey, has_cursor, is_validation=bool(scan and scan.what == "validation"))
    if not resizer.follows_attribute and resizer.why_not_cut:
        return survey.as_fixed(data, resizer.why_not_cut)
    return dataclasses.replace(data, resized=resizer.resized, check=resizer.check, trial_rows=survey.rows())


class _Resizer:
    def __init__(self, dataset: Any, data: Data, survey: Survey, has_cursor: bool, is_validation: bool) -> None:
        assert data.batch_size
        self._has_cursor, self._is_validation = has_cursor, is_validation
        self._dataset, self._rows, self._user_size = dataset, data.rows, data.batch_size
        self._layout = layout.layout_of([batch for batch in survey.pool.items if size_of(batch) == data.batch_size])
        self._check_regrouped = regrouping_check(survey, data.batch_size)
        self._by_attribute = functools.cache(self._mismatch_by_attribute)
        self.why_not_cut = survey.why_not_cut()
        self.follows_attribute = isinstance(vars(dataset).get("batch_size"), int)
        if self.follows_attribute:
            mismatch = self._by_attribute(3 if self._user_size == 2 else 2)
            self.follows_attribute = mismatch is None or mismatch.harm is not Harm.FAILURE

    def _mismatch_by_attribute(self, size: int) -> Mismatch | None:
        failure = Mismatch(f"its batches do not follow its batch_size to {size:,}", Harm.FAILURE)
        with _left_as_it_was(self._dataset, self._has_cursor):
            probe = copy.copy(self._dataset)
            probe.batch_size = size
            if probe.num_batches == 0:
                return failure
            try:
                first, rows = probe[0], regrouping.rows_of(probe, size)
            except Exception:  # it ran at its own size
                return failure
            if (
                size_of(first) != min(size, rows or size)
                or abs((rows or 0) - (self._rows or 0)) >= size + self._user_size
            ):
                return failure
            if rows and rows == self._rows and not self._ends_alike(probe):
                return failure
        broken = layout.broken_layout(self._layout, [first], size, laid_out_anew=True)
        return broken or (None if rows == self._rows else other_rows(size))

    def _ends_alike(self, probe: Any) -> bool:
        """A batch may start where the old size would put it."""
        if self._has_cursor:
            return True
        original, new = (_labels_of(dataset[dataset.num_batches - 1]) for dataset in (self._dataset, probe))
        last_rows = ((one[-1:], other[-1:]) for one, other in zip(original, new, strict=False))
        return all(one.shape != other.shape or batches.are_equal(one, other) for one, other in last_rows)

    def _uses_attribute(self, size: int) -> bool:
        if self.why_not_cut or self._has_cursor:
            return self.follows_attribute
        # Regrouped rows are the user's own whatever the data set does with its size between epochs.
        return self.follows_attribute and not self._is_validation and self._by_attribute(size) is None

    def check(self, size: int, exact: bool) -> Mismatch | None:
        if self._uses_attribute(size):
            mismatch = self._by_attribute(size)
            return None if mismatch and mismatch.harm is Harm.REMAINDER and not exact else mismatch
        if self._has_cursor and size % self._user_size:  # a batch at a seam would be asked for twice
            return Mismatch("it gives other rows each time that a batch is asked for, so its batches cannot be cut")
        return self._check_regrouped(size, exact)

    def resized(self, size: int) -> Any:
        if self._uses_attribute(size):
            return view_of(self._dataset, batch_size=size)
        return regrouping.Regrouped(self._dataset, self._user_size, self._rows, size)
