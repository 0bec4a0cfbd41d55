"""Runs each batch in the first way that is exact and fits: cut by length, whole, in parts, or recomputed."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

from batchfit._core.errors import warn
from batchfit._core.recovery import Recovery
from batchfit._data.batches import CannotSplitError
from batchfit._data.nodes import Batch
from batchfit._recovery.attempt import Attempt, Policy
from batchfit._recovery.by_length.cutter import Cut, Cutter
from batchfit._recovery.causes import Held
from batchfit._recovery.cut_attempt import CutAttempt
from batchfit._recovery.execution import Execution
from batchfit._recovery.gauge import FindDevices, Gauge, MemoryLimit
from batchfit._recovery.intact import Keeper
from batchfit._recovery.merging import Rules
from batchfit._recovery.parts import Part, SplitBatch, Uncut, split_by_user
from batchfit._recovery.shortage import Shortage
from batchfit._recovery.way import Way
from batchfit._recovery.work import Work


class Executor:
    """Runs the batches of one kind of step in a way that fits, in trials and in the run.

    For a step that no search has sized, `memory_limit` has it measured on some rows of a batch.
    """

    def __init__(
        self,
        recoveries: list[Recovery],
        split_batch: SplitBatch | None,
        find_devices: FindDevices,
        stage: str = "training",
        execution: Execution | None = None,
        memory_limit: MemoryLimit = None,
        verbose: bool = True,
        policy: Policy = Policy.RECOVERS,
        cutter: Cutter | None = None,
    ) -> None:
        self._recoveries, self._split_batch, self._stage, self._policy = recoveries, split_batch, stage, policy
        self._execution = execution = execution or Execution()
        self._planned, self._capacity = execution.way if stage == "training" else Way(), execution.capacity.get(stage)
        self._shortage, self._held, self._keeper = Shortage(), Held(find_devices), Keeper()
        self._rules = Rules(are_predictions=stage == "prediction")
        self._gauge = None if memory_limit is None else Gauge(find_devices, memory_limit)
        self._may_warn = verbose
        # Parts hold gradients that a whole batch does not, so they are risked only where an error is survived.
        self._cutter = cutter if policy is Policy.RECOVERS or self._planned.has_parts else None

    def as_part(self, batch: Batch, work: Work) -> Part:
        try:
            if self._execution.refusal:
                raise CannotSplitError(self._execution.refusal)
            return split_by_user(batch, self._split_batch) if self._split_batch else work.as_part(batch)
        except CannotSplitError as reason:
            return Uncut(batch, str(reason))

    def run(self, batch: Batch, step: int, work: Work) -> Any:
        self._held.before_step()
        if self._gauge:
            self._measure(self._gauge, batch, work)
        whole = functools.cache(lambda: self.as_part(batch, work))
        way, after_error = self._way_for(batch, whole, work)
        if cut := self._cut([batch], work, way):
            return self._run_cut(cut, step, work, way, after_error)
        attempt = Attempt(work, whole, self._rules, self._held, self._keeper, self._policy)
        output = attempt.run(batch, way, self._shortage.way)
        if not attempt.is_plain:
            self._learn_from(attempt, batch, step, work, after_error)
        return output

    def run_together(self, batches: list[Batch], step: int, work: Work) -> Any:
        """Cuts the batches of one update as one. None if they are to be run one by one."""
        way, after_error = self._way_for(batches, lambda: self.as_part(batches[0], work), work)
        cut = self._cut(batches, work, way)
        return cut and self._run_cut(cut, step, work, way, after_error)

    def _way_for(self, batch: Batch, whole: Callable[[], Part], work: Work) -> tuple[Way, bool]:
        """The way, and whether an earlier error has set it."""
        if self._execution.evidence:
            work.trust(self._execution.evidence)
        after_error = self._shortage.way_for(batch, may_relax=work.survives_errors())
        way = after_error or self._planned
        if self._capacity and (count := self._capacity.parts_for(batch)) > 1:
            way = dataclasses.replace(way, rows=min(way.rows, math.ceil(whole().rows / count)))
        return way, after_error is not None

    def _cut(self, batches: list[Batch], work: Work, way: Way) -> Cut | None:
        as_part = functools.partial(self.as_part, work=work)
        return self._cutter.cut(batches, as_part, work, way, self._rules) if self._cutter else None

    def _run_cut(self, cut: Cut, step: int, work: Work, way: Way, after_error: bool) -> Any:
        assert self._cutter
        attempt = CutAttempt(work, lambda: cut.whole, self._rules, self._held, self._keeper, self._policy)
        output = attempt.run_cut(cut, self._cutter, way)
        if attempt.error or attempt.has_lost_parts_for_good:
            self._learn_from(attempt, [one.batch for one in cut.whole.as_drawn], step, work, after_error)
        return output

    def _learn_from(self, attempt: Attempt, batch: Batch, step: int, work: Work, after_error: bool) -> None:
        if attempt.has_lost_parts_for_good:
            self._planned = attempt.way if self._planned.has_parts else self._planned
            self._shortage.way = attempt.way
        if attempt.error:
            self._shortage.note_error(batch, attempt.way, was_relaxed=not after_error)
            parts = max(1, len(attempt.parts))
            way_name = "recomputed" if attempt.way.recomputed else "parts"
            self._recoveries.append(Recovery(step, attempt.whole.rows, parts, self._stage, way_name))
        if attempt.error or not (self._planned.has_parts or work.recipe_rows):
            self._warn_once(step, attempt, work)

    def _measure(self, gauge: Gauge, batch: Batch, work: Work) -> None:
        """It runs the step more often than the user asked for, so not on a batch that a fit has shown to be small."""
        self._gauge, whole = None, self.as_part(batch, work)
        if not isinstance(whole, Uncut) and whole.rows > max(1, self._execution.rows_in_fit):
            with work.without_trace():
                self._capacity = gauge.capacity(whole, work.numbers)

    def _warn_once(self, step: int, attempt: Attempt, work: Work) -> None:
        if not self._may_warn:
            return
        self._may_warn = False
        happened = "ran out of memory" if attempt.error else "is larger than what is known to fit"
        trains, is_split = self._stage == "training", len(attempt.parts) > 1
        done = f"ran it in {len(attempt.parts):,} parts" if is_split else "ran it again"
        if attempt.way.recomputed:
            done += f" with {attempt.way.modules_in_words} recomputed"
        if trains:
            done += ", which made one update" if is_split else ", which made the same update"
        message = (
            f"At {self._stage} step {step:,} a batch of {attempt.whole.rows:,} rows {happened}. batchfit {done}, "
            f"and will {'split' if is_split else 'do so for'} others like it. No row is lost"
        )
        has_batch_norm = trains and is_split and work.has_batch_norm()
        warn(f"{message}, but BatchNorm now sees fewer at a time." if has_batch_norm else f"{message}.")
