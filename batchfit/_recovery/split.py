"""Runs one batch in parts, which it halves until they fit."""

import contextlib
import functools
import gc
import math
from collections.abc import Callable, Iterator
from typing import Any

from batchfit._core.errors import BatchFitError
from batchfit._recovery.causes import Held
from batchfit._recovery.merging import Rules
from batchfit._recovery.parts import Part
from batchfit._recovery.work import CannotRecoverError, Context, Work
from batchfit._trial.oom import Verdict, classify, drop_tracebacks, is_batch_norm_on_one_row

#: To see whether a number sums or averages, some rows are run together and in this many pieces.
_PIECES = 8


def after_error(error: Exception, part: Part, work: Work, held: Held) -> Context | None:
    """None if the error must go on to the user. It then has a note that says why."""
    if part.rows > 1:
        try:
            return work.after_error(error)
        except CannotRecoverError as reason:
            error.add_note(f"batchfit cannot run this batch again in parts. {reason}")
    elif classify(error) is Verdict.MEMORY:
        error.add_note(f"batchfit: even a single row runs out of memory. {held.cause()}")
    return None


class Split:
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

    def run(self, count: int) -> None:
        parts, work, rules = self.whole.split(count), self._work, self._rules
        if work.loss and work.makes_one_update:
            self._settle(functools.partial(rules.shares_are_in_doubt, work.loss, parts), len(parts))
        self._run(parts)
        if work.makes_one_update:
            measured = list(zip(self.parts, map(work.numbers_in, self.results), strict=True))
            self._settle(functools.partial(rules.is_in_doubt, measured), len(measured))

    def _run(self, parts: list[Part]) -> None:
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
                    if (found := after_error(error, part, self._work, self._held)) is None:
                        raise
                    self._forget(error)
                self._lightest_failed, redoing = part.weight, found
                gc.collect()  # it is slow, so the first error goes without
            with redoing:
                self._run(part.split(2))

    def _settle(self, is_in_doubt: Callable[[], bool], count: int) -> None:
        """Compares rows with their pieces until the rules leave no doubt, or no two rows fit."""
        if not is_in_doubt():
            return
        most = self.whole.rows // 2
        with self._work.without_trace():
            while True:
                try:
                    return self._compare(self.whole.samples(min(count, most)), is_in_doubt)
                except Exception as error:
                    if not self._means_memory(error):
                        raise
                    self._forget(error)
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

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self.error and is_batch_norm_on_one_row(error):
                self.error.add_note(f"batchfit: even two rows run out of memory. {self._held.cause()}")
                raise self.error from None
            if self.error and isinstance(error, CannotRecoverError):
                self.error.add_note(f"batchfit cannot run this batch again in parts. {error}")
                raise self.error from None
            if not (self._means_memory(error) or isinstance(error, BatchFitError)):
                error.add_note(
                    f"batchfit was running a batch of {self.whole.rows:,} rows in parts, for lack of memory. "
                    f"{self.whole.advice}"
                )
            raise
