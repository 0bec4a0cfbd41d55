"""Remembers what ran out of memory, and says which batches not to try whole."""

import math

from batchfit._data.batches import weight_of
from batchfit._data.nodes import Batch
from batchfit._recovery.way import Way

#: Heavy batches are tried whole again after so many were split. It doubles with each error.
_FIRST_WAIT = 4
#: After this many waits' worth of batches without an error, the next shortage is taken for a new one.
_CALM = 4


class Shortage:
    def __init__(self) -> None:
        self._lightest_failed = math.inf
        #: The way that the latest error led to.
        self.way = Way()
        self._wait, self._split_in_a_row, self._since_error = _FIRST_WAIT // 2, 0, 0

    def way_for(self, batch: Batch, may_relax: bool) -> Way | None:
        """Called once for each batch. Until there has been an error, it does not look at it."""
        self._since_error += 1
        if self._lightest_failed == math.inf or weight_of(batch) < self._lightest_failed:
            return None
        self._split_in_a_row += 1
        if self._split_in_a_row > self._wait and may_relax:
            self._lightest_failed = math.inf  # if this one fails, it is remembered anew
            return None
        return self.way

    def note_error(self, batch: Batch, way: Way, was_relaxed: bool) -> None:
        self._lightest_failed, self.way = min(self._lightest_failed, weight_of(batch)), way
        if was_relaxed:
            is_new = self._split_in_a_row <= self._wait and self._since_error > _CALM * self._wait
            self._wait = _FIRST_WAIT if is_new else 2 * self._wait
            self._split_in_a_row = self._since_error = 0
