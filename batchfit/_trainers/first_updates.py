"""Checks that a run whose sizes batchfit has changed begins as its summary says. Other code may have undone them."""

from __future__ import annotations

import contextlib

from batchfit._core.errors import NotAsPlannedError
from batchfit._data.batches import CannotSplitError, rows_of
from batchfit._data.nodes import Batch
from batchfit._trainers.driver import Decision

#: One batch may be an epoch's last, and a collate function may drop some rows.
_BATCHES, _LEAST_SHARE = 3, 0.9


class FirstUpdates:
    def __init__(self, decision: Decision, devices_in_a_batch: int = 1) -> None:
        plan, run = decision.plan, decision.run
        self._accumulation = plan.accumulation_steps
        self._is_changed = (plan.batch_size, plan.accumulation_steps) != (run.batch_size, run.accumulation)
        samples = min(plan.batch_size, run.rows // run.devices) if run.rows else plan.batch_size
        self._rows = samples * devices_in_a_batch if decision.limits.has_countable_rows else 0
        self._other_rows: list[int] = []

    def check_batch(self, batch: Batch) -> None:
        """Checks that a batch, as the loader gave it, has about the planned number of rows."""
        if not self._rows:
            return
        rows = self._rows
        with contextlib.suppress(CannotSplitError):
            rows = rows_of(batch)
        self._other_rows.append(rows)
        if _LEAST_SHARE <= rows / self._rows <= 1 / _LEAST_SHARE or len(set(self._other_rows[1:])) > 1:
            self._rows = 0
        elif len(self._other_rows) == _BATCHES:
            raise NotAsPlannedError(
                f"The first batches have {rows:,} rows, where batchfit's summary stands for {self._rows:,}. Other code "
                "has replaced the data, or set its batch size, after the search."
            )

    def check_accumulation(self, batches_in_an_update: int, updates_done: int) -> None:
        """Later changes are the user's own schedule."""
        self._is_changed &= updates_done < _BATCHES
        if self._is_changed and batches_in_an_update != self._accumulation:
            raise NotAsPlannedError(
                f"An update is made of {batches_in_an_update:,} batches, where batchfit's summary stands for "
                f"{self._accumulation:,}. Other code has set the accumulation after the search."
            )
