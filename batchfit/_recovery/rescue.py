"""Runs each batch whole if it can, and otherwise in parts that it halves until they fit."""

from __future__ import annotations

import abc
import contextlib
import gc
import math
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from batchfit._core.errors import BatchFitError, warn
from batchfit._core.recovery import Recovery
from batchfit._data.splitting import CannotSplitError
from batchfit._recovery.causes import Held
from batchfit._recovery.gauge import FindDevices, Gauge, MemoryLimit
from batchfit._recovery.merging import Path, Rules
from batchfit._recovery.parts import Part, Splitter
from batchfit._recovery.shortage import Shortage, Sized
from batchfit._trial.oom import Verdict, classify, drop_tracebacks

Context = contextlib.AbstractContextManager[object]
#: To see whether a number sums or averages, some rows are run together and in this many pieces.
_PIECES = 8
_FEWER_ROWS = "BatchNorm, and losses that compare rows, now see fewer of them"


class CannotRecoverError(BatchFitError):
    """Raised by a `Work`. Its message is a sentence that says why."""


class Work(abc.ABC):
    """What a host does with one batch."""

    #: False where each part makes an update of its own.
    makes_one_update = True

    @abc.abstractmethod
    def whole(self) -> Any:
        """The step as it is without batchfit."""

    def in_parts(self) -> Context:
        """Surrounds all calls of `numbers` and `run`."""
        return contextlib.nullcontext()

    def without_trace(self) -> Context:
        """Surrounds a series of calls of `numbers`, and undoes what they change."""
        return contextlib.nullcontext()

    def numbers(self, part: Part) -> Mapping[Path, float]:
        """The loss, and whatever else must be merged, of a run on `part` that makes no update."""
        return {}

    def has_shown_enough(self, rules: Rules) -> bool:
        """False if `numbers` is to be asked again for the next batch, as after a loss of 0."""
        return True

    @abc.abstractmethod
    def run(self, part: Part, batch: Part, rules: Rules) -> Any:
        """The step on one part of `batch`."""

    def after_error(self, error: Exception) -> Context:
        """Notes how far `whole` or `run` got. What it returns surrounds the parts that do the rest."""
        return contextlib.nullcontext()

    @abc.abstractmethod
    def finish(self, parts: list[Part], results: list[Any], rules: Rules) -> Any:
        """What `whole` would have returned."""


class Rescue:
    """For the batches of one kind of step. A batch that is larger than `sized` is split without being tried.

    For a step that no search has sized, `memory_limit` has it measured on the first batch.
    """

    def __init__(
        self,
        recoveries: list[Recovery],
        splitter: Splitter,
        find_devices: FindDevices,
        stage: str = "training",
        sized: Sized | None = None,
        memory_limit: MemoryLimit = None,
        verbose: bool = True,
    ) -> None:
        self._recoveries, self._splitter, self._stage, self._sized = recoveries, splitter, stage, sized
        self._shortage, self._held, self._rules = Shortage(), Held(find_devices), Rules()
        self._gauge = None if memory_limit is None else Gauge(find_devices, memory_limit)
        self._knows_rules = False
        self._may_warn = verbose

    def run(self, batch: Any, step: int, work: Work) -> Any:
        self._held.before_step()
        if self._gauge and not self._sized and (first := self._split_beforehand(batch)):
            with work.without_trace():
                self._sized = Sized.of([self._gauge.largest_part(first, work.numbers).batch])
        count = max(self._shortage.parts_for(batch), self._sized.parts_for(batch) if self._sized else 1)
        callers_error, failure = sys.exception(), None
        whole = self._split_beforehand(batch) if count > 1 else None
        redoing: Context = contextlib.nullcontext()
        if whole is None:
            try:
                return work.whole()
            except Exception as error:
                if classify(error, ignoring=callers_error) is Verdict.UNRELATED:
                    raise
                try:
                    whole = self._splitter(batch)
                except CannotSplitError as reason:
                    error.add_note(f"batchfit cannot split this batch, since {reason}. Pass split_batch=.")
                if whole is None or (found := _after_error(error, whole, work, self._held)) is None:
                    raise
                drop_tracebacks(error, ignoring=callers_error)
                failure, count, redoing = error, 2, found
        split = _Split(work, whole, self._rules, self._held, failure, callers_error)
        with split.explaining(), work.in_parts(), redoing:
            if not self._knows_rules and work.makes_one_update:
                with work.without_trace():
                    self._knows_rules = split.learn_rules(count)
            split.run(whole.split(count))
        if split.error:
            self._shortage.note_error(batch, len(split.parts), was_whole=failure is not None)
            self._recoveries.append(Recovery(step, whole.rows, len(split.parts), self._stage))
        self._warn_once(step, split, work)
        return work.finish(split.parts, split.results, self._rules)

    def _split_beforehand(self, batch: Any) -> Part | None:
        """None for a batch that cannot be split, and may yet fit."""
        with contextlib.suppress(CannotSplitError):
            return whole if (whole := self._splitter(batch)).rows > 1 else None
        return None

    def _warn_once(self, step: int, split: _Split, work: Work) -> None:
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
        warn(f"{message}, but {_FEWER_ROWS}." if self._stage == "training" else f"{message}.")


def _after_error(error: Exception, part: Part, work: Work, held: Held) -> Context | None:
    """None if the error must go on to the user. It then has a note that says why."""
    if part.rows > 1:
        try:
            return work.after_error(error)
        except CannotRecoverError as reason:
            error.add_note(f"batchfit cannot run this batch again in parts. {reason}")
    elif classify(error) is Verdict.MEMORY:
        error.add_note(f"batchfit: even a single row runs out of memory. {held.cause()}")
    return None


class _Split:
    """One batch on its way through in parts."""

    def __init__(
        self,
        work: Work,
        whole: Part,
        rules: Rules,
        held: Held,
        error: Exception | None,
        callers_error: BaseException | None,
    ) -> None:
        self._work, self._rules, self._held, self._callers_error = work, rules, held, callers_error
        self.whole, self.error = whole, error
        self.parts: list[Part] = []
        self.results: list[Any] = []
        self._lightest_failed = math.inf

    def run(self, parts: list[Part]) -> None:
        for part in parts:
            redoing: Context = contextlib.nullcontext()
            if part.rows == 1 or self._lightest_failed == math.inf or part.weight < self._lightest_failed:
                try:
                    self.results.append(self._work.run(part, self.whole, self._rules))
                    self.parts.append(part)
                    continue
                except Exception as error:
                    if not self._means_memory(error):
                        raise
                    if (found := _after_error(error, part, self._work, self._held)) is None:
                        raise
                    self._forget(error)
                self._lightest_failed, redoing = part.weight, found
                gc.collect()  # it is slow, so the first error goes without
            with redoing:
                self.run(part.split(2))

    def learn_rules(self, count: int) -> bool:
        """False if no two rows fit together, or the step gave too little to go by."""
        together = self.whole.split(count)[0]
        together = together if together.rows > 1 else self.whole.split(self.whole.rows // 2)[0]
        while together.rows > 1:
            try:
                whole = self._work.numbers(together)
                pieces = together.split(min(_PIECES, max(2, together.rows // 2)))
                self._rules.learn(whole, [(piece, self._work.numbers(piece)) for piece in pieces])
                return self._work.has_shown_enough(self._rules)
            except Exception as error:
                if not self._means_memory(error):
                    raise
                self._forget(error)
            together = together.split(2)[0]
        return False

    def _means_memory(self, error: Exception) -> bool:
        return classify(error, ignoring=self._callers_error) is not Verdict.UNRELATED

    def _forget(self, error: Exception) -> None:
        drop_tracebacks(error, ignoring=self._callers_error)
        self.error = error

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            is_batch_norm = isinstance(error, ValueError) and "more than 1 value" in str(error)
            if self.error and is_batch_norm:
                self.error.add_note(f"batchfit: even two rows run out of memory. {self._held.cause()}")
                raise self.error from None
            if self.error and isinstance(error, CannotRecoverError):
                self.error.add_note(f"batchfit cannot run this batch again in parts. {error}")
                raise self.error from None
            if not (self._means_memory(error) or isinstance(error, BatchFitError)):
                error.add_note(
                    f"batchfit was running a batch of {self.whole.rows:,} rows in parts, for lack of memory. "
                    "If its rows are not along the first axis of every array, pass split_batch=."
                )
            raise
