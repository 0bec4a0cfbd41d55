"""Runs each batch whole if it can, and otherwise in parts."""

import contextlib
import sys
from typing import Any

from batchfit._core.errors import warn
from batchfit._core.recovery import Recovery
from batchfit._data.splitting import CannotSplitError
from batchfit._recovery.causes import Held
from batchfit._recovery.gauge import FindDevices, Gauge, MemoryLimit
from batchfit._recovery.intact import Keeper
from batchfit._recovery.merging import Rules
from batchfit._recovery.parts import Part, Splitter
from batchfit._recovery.shortage import Shortage, Splitting
from batchfit._recovery.split import Split, after_error
from batchfit._recovery.work import Context, Work
from batchfit._trial.oom import Verdict, classify, drop_tracebacks

_WAS_WRITTEN = (
    "batchfit cannot run this batch again in parts. The step had already changed it in place, as no step before it "
    "did. Write x = x / 255 in place of x /= 255."
)


class Rescue:
    """For the batches of one kind of step. One that is larger than the search has sized is split without being tried.

    For a step that no search has sized, `memory_limit` has it measured on some rows of a batch.
    """

    def __init__(
        self,
        recoveries: list[Recovery],
        splitter: Splitter,
        find_devices: FindDevices,
        stage: str = "training",
        splitting: Splitting | None = None,
        memory_limit: MemoryLimit = None,
        verbose: bool = True,
    ) -> None:
        splitting = splitting or Splitting()
        self._recoveries, self._splitter, self._stage = recoveries, splitting.allowing(splitter), stage
        self._sized, self._rows_in_fit = splitting.sized.get(stage), splitting.rows_in_fit
        self._shortage, self._held, self._keeper = Shortage(), Held(find_devices), Keeper()
        self._rules = Rules(are_predictions=stage == "prediction")
        self._gauge = None if memory_limit is None else Gauge(find_devices, memory_limit)
        self._may_warn = verbose

    def run(self, batch: Any, step: int, work: Work) -> Any:
        self._held.before_step()
        if self._gauge:
            self._measure(self._gauge, batch, work)
        count = max(self._shortage.parts_for(batch), self._sized.parts_for(batch) if self._sized else 1)
        callers_error, failure = sys.exception(), None
        whole = self._split_beforehand(batch) if count > 1 else None
        redoing: Context = contextlib.nullcontext()
        if whole is None:
            try:
                with self._keeper.keeping(batch):
                    return work.whole()
            except Exception as error:
                if classify(error, ignoring=callers_error) is Verdict.UNRELATED:
                    raise
                whole = self._split_after(error, batch)
                if whole is None or (found := after_error(error, whole, work, self._held)) is None:
                    raise
                drop_tracebacks(error, ignoring=callers_error)
                failure, count, redoing = error, 2, found
        split = Split(work, whole, self._rules, self._held, failure, callers_error)
        with split.explaining(), work.in_parts(), redoing:
            split.run(count)
        if split.error:
            self._shortage.note_error(batch, len(split.parts), was_whole=failure is not None)
            self._recoveries.append(Recovery(step, whole.rows, len(split.parts), self._stage))
        self._warn_once(step, split, work)
        return work.finish(split.parts, split.results, self._rules)

    def _measure(self, gauge: Gauge, batch: Any, work: Work) -> None:
        """It runs the step more often than the user asked for, so not on a batch that a fit has shown to be small."""
        self._gauge = None
        if (whole := self._split_beforehand(batch)) and whole.rows > self._rows_in_fit:
            with work.without_trace():
                self._sized = gauge.sized(whole, work.numbers)

    def _split_after(self, error: Exception, batch: Any) -> Part | None:
        """None if the error must go on to the user. It then has a note that says why."""
        if not self._keeper.put_back():
            error.add_note(_WAS_WRITTEN)
            return None
        try:
            return self._splitter(batch)
        except CannotSplitError as reason:
            error.add_note(f"batchfit cannot split this batch, since {reason}. Pass split_batch=.")
        return None

    def _split_beforehand(self, batch: Any) -> Part | None:
        """None for a batch that cannot be split, and may yet fit."""
        with contextlib.suppress(CannotSplitError):
            return whole if (whole := self._splitter(batch)).rows > 1 else None
        return None

    def _warn_once(self, step: int, split: Split, work: Work) -> None:
        if not self._may_warn:
            return
        self._may_warn = False
        happened = "ran out of memory" if split.error else "is larger than what is known to fit"
        outcome = ", each as a step of its own, since the step makes its own updates"
        if work.makes_one_update:
            outcome = ", which made one update" if self._stage == "training" else ""
        message = (
            f"At {self._stage} step {step:,} a batch of {split.whole.rows:,} rows {happened}. batchfit ran it in "
            f"{len(split.parts):,} parts{outcome}, and will split others like it. No row is lost"
        )
        has_batch_norm = self._stage == "training" and work.has_batch_norm()
        warn(f"{message}, but BatchNorm now sees fewer at a time." if has_batch_norm else f"{message}.")
