"""Takes one batch down the ladder of ways, until it has run or none is left."""

import contextlib
import enum
import functools
import gc
import heapq
import math
import sys
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from batchfit._core.errors import BatchFitError
from batchfit._data.nodes import Batch
from batchfit._recovery import ladder
from batchfit._recovery.causes import Held
from batchfit._recovery.intact import Keeper
from batchfit._recovery.merging import Rules
from batchfit._recovery.parts import Part, Uncut
from batchfit._recovery.way import Way
from batchfit._recovery.work import CannotRecoverError, Context, DoesNotAddUpError, NewPathError, Work
from batchfit._trial.oom import Verdict, classify, drop_tracebacks, is_batch_norm_on_one_row

#: To see whether a number sums or averages, some rows are run together and in this many pieces.
_PIECES = 8
_CANNOT_RERUN = "batchfit cannot run this batch again."
_WAS_WRITTEN = (
    "The step had already changed it in place, as no step before it did. Write x = x / 255 in place of x /= 255."
)


class Policy(enum.Enum):
    RECOVERS = enum.auto()
    RAISES = enum.auto()
    #: It raises, and runs only two parts of a batch, since the others would take no more memory.
    TRIAL = enum.auto()


class Attempt:
    #: The batch ran at once, in one piece.
    is_plain = True
    has_lost_parts_for_good = False
    #: The latest out-of-memory error.
    error: Exception | None = None
    #: One that fits in no way.
    failed_row: Part | None = None

    def __init__(
        self, work: Work, as_part: Callable[[], Part], rules: Rules, held: Held, keeper: Keeper, policy: Policy
    ) -> None:
        self._work, self._as_part, self._rules, self._held, self._keeper = work, as_part, rules, held, keeper
        self._recovers, self._is_trial = policy is Policy.RECOVERS, policy is Policy.TRIAL
        self._callers_error = sys.exception()
        self.parts: list[Part] = []
        self._results: list[Any] = []

    @functools.cached_property
    def whole(self) -> Part:
        """A healthy step does not look for the rows of its batch."""
        return self._as_part()

    def run(self, batch: Batch, way: Way, earlier: Way) -> Any:
        """`earlier` is the way that the latest error led to."""
        work, keeper, self.way = self._work, self._keeper, way
        redoing: Context = contextlib.nullcontext()
        if self._may_run_whole():
            try:
                with keeper.keeping(batch), work.recomputing(way):
                    return work.whole()
            except DoesNotAddUpError as error:
                self._refuse_unless_merged(error)
                redoing = self._rewound(error)
            except Exception as error:
                if (found := self._after(error, None, None)) is None:
                    raise
                redoing = found
        self.is_plain = False
        with self._explaining(), work.in_parts(), redoing:
            batches = self._batches_of_the_recipe()
            if self.error and len(batches) == 1:
                # Measuring is dear, so a shortage that has come back is met as it was before.
                is_known = earlier.recomputed and earlier.share < way.share
                self.way = earlier if is_known else ladder.next_way(way, self.whole, self.whole, work)
            for one in batches:
                self._run_batch(one)
            self._settle_numbers()
        return self._finished()

    def _settle_numbers(self) -> None:
        if self.parts and self._work.compares_numbers():
            measured = list(zip(self.parts, map(self._work.numbers_in, self._results), strict=True))
            self._settle(functools.partial(self._rules.is_in_doubt, measured), len(measured))

    def _finished(self) -> Any:
        return self._work.finish(self.parts, self._results, self._rules) if self.parts else self._results[0]

    def _may_run_whole(self) -> bool:
        if self.way.has_parts and not isinstance(self.whole, Uncut) and self.way.parts_for(self.whole) > 1:
            return False
        if not self._is_merged():
            return True
        evidence = self._work.evidence(self.whole, self.whole.rows)
        return evidence.may_regroup and evidence.least_rows == 1

    def _is_merged(self) -> bool:
        rows = self._work.recipe_rows
        return bool(rows and self.whole.rows > rows and not isinstance(self.whole, Uncut))

    def _refuse_unless_merged(self, error: DoesNotAddUpError) -> None:
        if not self._is_merged():
            raise BatchFitError(
                f"batchfit makes your batches fit by accumulation, which no longer gives their update, since {error}. "
                'It has stopped before that update. Resume with more memory, or pass loss_reduction="mean" to go on.'
            ) from None

    def _batches_of_the_recipe(self) -> list[Part]:
        """Merged batches that cannot run as one are taken apart again."""
        if not self._is_merged():
            return self.whole.as_drawn
        rows = self._work.recipe_rows or 1
        if self.error:
            self.way = Way(rows=rows)
        return [batch for drawn in self.whole.as_drawn for batch in drawn.chunks(rows)]

    def _run_batch(self, batch: Part) -> None:
        work, done = self._work, len(self.parts)
        while True:
            if (count := self.way.parts_for(batch)) > 1:
                evidence = ladder.evidence_for(batch, math.ceil(batch.rows / count), work)
                if evidence.rules_out(self.way) and self._is_trial:
                    raise DoesNotAddUpError(evidence.refusal or evidence.drawback)
                if evidence.rules_out(self.way):
                    self.has_lost_parts_for_good = evidence.is_final
                    self.way = ladder.next_way(Way(), batch, batch, work, self.way.share / count)
                elif work.loss and work.compares_numbers():
                    self._settle(
                        functools.partial(self._rules.shares_are_in_doubt, work.loss, batch.split(count)), count
                    )
            try:
                with work.adding_up(batch):
                    return self._run(batch, batch)
            except DoesNotAddUpError as error:
                if work.recipe_rows:
                    self._refuse_unless_merged(error)
                if self.way.parts_for(batch) == 1:
                    raise CannotRecoverError(f"DDP cannot be given its gradients, since {error}.") from None
                if self._keeper.has_seen_writes:
                    raise CannotRecoverError(f"Its parts ceased to add up, since {error}. {_WAS_WRITTEN}") from None
                del self.parts[done:], self._results[done:]

    def _run(self, part: Part, batch: Part) -> None:
        work = self._work
        if (count := self.way.parts_for(part)) > 1:
            parts = part.split(count)
            for smaller in heapq.nlargest(2, parts, key=lambda one: one.weight) if self._is_trial else parts:
                self._run(smaller, batch)
            return
        is_whole = part is self.whole and work.can_rerun_whole()
        try:
            with self._keeper.keeping(part.batch), work.recomputing(Way() if self.way.spares(part) else self.way):
                self._results.append(work.whole() if is_whole else work.run(part, batch, self._rules))
        except NewPathError as error:
            redoing, has_failed, path = self._rewound(error), False, error.path
        except Exception as error:
            if (found := self._after(error, part, batch)) is None:
                raise
            redoing, has_failed = found, True
        else:
            self.parts += [] if is_whole else [part]
            return
        with redoing:
            if has_failed:
                gc.collect()  # it is slow, so the first error goes without
                self.way = ladder.next_way(self.way, part, batch, work)
            else:
                self._check_path(part, batch, path)
            self._run(part, batch)

    def _check_path(self, part: Part, batch: Part, path: Hashable) -> None:
        self._work.check_path(part, batch)

    def _rewound(self, error: Exception) -> Context:
        if not self._keeper.put_back():
            raise CannotRecoverError(_WAS_WRITTEN)
        return self._work.after_error(error)

    def _after(self, error: Exception, part: Part | None, batch: Part | None) -> Context | None:
        """None if the error must go on to the user. It then has a note that says why, if it is for lack of memory."""
        if not (self._recovers and self._means_memory(error)):
            return None
        try:
            redoing = self._rewound(error)
        except CannotRecoverError as reason:
            error.add_note(f"{_CANNOT_RERUN} {reason}")
            return None
        part, batch = part or self.whole, batch or self.whole
        if not ladder.is_last(self.way, part, batch, self._work):
            self._forget(error)
            return redoing
        if reason_in_words := ladder.why_none_fits(self.way, part, batch, self._work):
            error.add_note(" ".join(filter(None, (reason_in_words, self._held.leak()))))
        elif classify(error) is Verdict.MEMORY:
            tried = ladder.on_recomputing(self.way, self._work)
            error.add_note(f"batchfit: even a single row runs out of memory. {self._held.cause()}{tried}")
            self.failed_row = part
        return None

    def _settle(self, is_in_doubt: Callable[[], bool], count: int) -> None:
        """Compares rows with their pieces until the rules leave no doubt, or no two rows fit."""
        if count < 2 or not is_in_doubt():
            return
        most = self.whole.rows // 2
        with self._work.without_trace():
            while True:
                try:
                    return self._compare(self.whole.samples(min(count, most)), is_in_doubt)
                except Exception as error:
                    if not self._means_memory(error):
                        raise
                    drop_tracebacks(error, ignoring=self._callers_error)
                if count >= most:
                    return
                count *= 2

    def _compare(self, samples: list[Part], is_in_doubt: Callable[[], bool]) -> None:
        for sample in samples:
            if sample.rows > 1:
                together, pieces = self._work.numbers(sample), sample.split(min(_PIECES, max(2, sample.rows // 2)))
                self._rules.learn(together, [(piece, self._work.numbers(piece)) for piece in pieces])
            if not is_in_doubt():
                return

    def _means_memory(self, error: Exception) -> bool:
        return classify(error, ignoring=self._callers_error) is not Verdict.UNRELATED

    def _forget(self, error: Exception) -> None:
        drop_tracebacks(error, ignoring=self._callers_error)
        self.error = error

    def _latest_error_with(self, reason: CannotRecoverError) -> Exception:
        if self.error:
            self.error.add_note(f"{_CANNOT_RERUN} {reason}")
        return self.error or reason

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self.error and is_batch_norm_on_one_row(error):
                self.error.add_note(f"batchfit: even two rows run out of memory. {self._held.cause()}")
                raise self.error from None
            if self.error and isinstance(error, CannotRecoverError):
                raise self._latest_error_with(error) from None
            if self._means_memory(error) and not hasattr(error, "__notes__") and (leak := self._held.leak()):
                error.add_note(f"batchfit: no room is left to run this batch in another way. {leak}")
            if not (self._means_memory(error) or isinstance(error, BatchFitError)):
                how = f"in parts, for lack of memory. {self.whole.advice}"
                if self.way.recomputed:
                    how = f"with {self.way.modules_in_words} recomputed, for lack of memory."
                error.add_note(f"batchfit was running a batch of {self.whole.rows:,} rows {how}")
            raise
