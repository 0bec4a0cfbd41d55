"""Runs a batch that is cut by length. If a part fails but for lack of memory, the batch runs as it was drawn."""

import traceback
from collections.abc import Hashable
from typing import Any

import numpy as np

from batchfit._recovery.attempt import Attempt
from batchfit._recovery.by_length import checking
from batchfit._recovery.by_length.cutter import Cut, Cutter
from batchfit._recovery.by_length.parts import Trimmed
from batchfit._recovery.long_row import longest_that_fits, on_a_long_row
from batchfit._recovery.parts import Part
from batchfit._recovery.probe import CannotTellError
from batchfit._recovery.way import Way
from batchfit._recovery.work import CannotRecoverError, DoesNotAddUpError
from batchfit._trial.oom import poisons_the_device


class CutAttempt(Attempt):
    is_plain = False

    def run_cut(self, cut: Cut, cutter: Cutter, way: Way) -> Any:
        """`way` is for the batch as it was drawn."""
        self._cutter, self.way = cutter, cut.way
        try:
            with self._work.in_parts():
                if not self._has_run(cut):
                    self.parts, self._results, self.way = [], [], way
                    with self._explaining():
                        for batch in self._batches_of_the_recipe():
                            self._run_batch(batch)
                self._settle_numbers()
        except CannotRecoverError as reason:
            raise self._latest_error_with(reason) from None
        except Exception as error:
            if isinstance(self.failed_row, Trimmed):
                traceback.clear_frames(error.__traceback__)
                error.add_note(self._on_the_row(self.failed_row))
            raise
        return self._finished()

    def _has_run(self, cut: Cut) -> bool:
        try:
            with self._work.adding_up_a_cut(cut.whole, cut.seen):
                self._run_parts(cut)
        except DoesNotAddUpError as reason:
            self._cutter.note_failure(reason)
            return False
        return True

    def _run_parts(self, cut: Cut) -> None:
        try:
            for part in cut.parts:
                self._run(part, cut.whole)
        except Exception as error:
            is_final = isinstance(error, DoesNotAddUpError | CannotRecoverError)
            if is_final or self._means_memory(error) or poisons_the_device(error):
                raise
            raise DoesNotAddUpError(f"the step fails on a trimmed part ({error!r:.120})") from error

    def _check_path(self, part: Part, batch: Part, path: Hashable) -> None:
        if isinstance(part, Trimmed):
            self._cutter.check_path(part, path, self._work, self.way)
        with self._work.recomputing(self.way):
            self._work.check_path(part, part if isinstance(part, Trimmed) else batch)

    def _on_the_row(self, row: Trimmed) -> str:
        (place,), length, probe = row.places, int(row.widths.max()), self._work.probe()

        def fits(shorter: int) -> bool:
            assert probe
            with probe.timing(self.way) as run:
                run(row.source.part([place], np.minimum(row.widths, shorter)).batch)
            return True

        def is_seen_to_fit(shorter: int) -> bool:
            try:
                return checking.looked_at(lambda: fits(shorter))
            except (CannotTellError, DoesNotAddUpError):
                return False

        return "batchfit: " + on_a_long_row(
            f"Row {place:,} of this batch", length, longest_that_fits(length, is_seen_to_fit)
        )
