"""Runs trials on a workload, and puts everything back afterwards."""

from __future__ import annotations

import contextlib
import gc
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass

from batchfit._core.attempt import Attempt, Outcome, Reading
from batchfit._core.errors import BatchFitError
from batchfit._core.progress import Progress
from batchfit._trial import host_memory, meter
from batchfit._trial.frames import is_raised_by_users_code
from batchfit._trial.oom import Verdict, classify, drop_tracebacks, poisons_the_device
from batchfit._trial.snapshot import Snapshot
from batchfit._trial.workload import Step, Workload


@dataclass(frozen=True)
class _Trial:
    label: str
    size: int
    steps: int
    survey: bool = False
    is_warm: bool = False


class Trials:
    def __init__(self, workload: Workload, snapshot: Snapshot, limit: int | None, progress: Progress) -> None:
        self.workload, self.device, self.snapshot, self.limit = workload, workload.device, snapshot, limit
        self.training: list[Attempt] = []
        self.validation: list[Attempt] = []
        #: The framework's error at the smallest size that raised one.
        self.error: BaseException | None = None
        self._progress = progress
        self._callers_error = sys.exception()
        self._primed = self._is_in_step = False
        self.last_size = 0
        self._get_ready()

    def train(self, size: int, steps: int, survey: bool = False, confirming: bool = False) -> Attempt:
        if confirming and self._primed:
            self.roll_back()
        # The first step makes the optimizer's state, and only the second one lives with it throughout.
        trial = _Trial("batch", size, steps if self._primed else max(steps, 2), survey, is_warm=self._primed)
        self._primed = True
        attempt = self._attempt(trial, self.training, self._train_step(size, confirming))
        return attempt or self.train(size, steps, survey, confirming)

    def _train_step(self, size: int, as_a_loop: bool = False) -> Step:
        return self.workload.train_loop(size) if as_a_loop else lambda: self.workload.train_step(size)()

    def validate(self, size: int, steps: int, survey: bool = False, confirming: bool = False) -> Attempt:
        """Every trial of validation starts as the run's will: after training."""
        if not self._primed:
            self.train(min(each.size for each in self.training if each.fits), 1, survey=True)
        trial = _Trial("validation batch", size, steps, survey)
        attempt = self._attempt(trial, self.validation, lambda: self.workload.val_step(size)())
        return attempt or self.validate(size, steps, survey, confirming)

    def reorder(self, size: int, recompile: bool) -> Attempt:
        """A step that the search does not learn from, since its ops may be in another order."""
        if recompile:
            self.workload.forget_compiled()
        trial, self._primed = _Trial("op order at batch", size, 1 if self._primed else 2), True
        earlier = [each for each in self.training if each.fits]
        return self._attempt(trial, earlier, self._train_step(size)) or self.reorder(size, recompile)

    def _attempt(self, trial: _Trial, log: list[Attempt], step: Step) -> Attempt | None:
        """None if an instrument was in the way. It is gone then, and the trial is to be run again."""
        self._progress.trying(trial.label, trial.size)
        self.last_size, self._is_in_step = trial.size, False
        started, steps = time.perf_counter(), trial.steps
        readings: dict[str, Reading] = {}
        outcome: Outcome | None
        try:
            with self.device.trial(trial.survey):
                readings, steps = self._measure(step, steps)
            over = any(reading.over_budget for reading in readings.values())
            outcome = Outcome.OVER_BUDGET if over else Outcome.FITS
        except Exception as error:
            outcome = self._judge(error, trial.size, log)
        del step  # a loop holds its last output
        if outcome in (Outcome.FITS, Outcome.OVER_BUDGET):
            self.device.release()
        else:
            self.roll_back()
        if outcome is None:
            return None
        log.append(Attempt(trial.size, outcome, steps, time.perf_counter() - started, readings, trial.is_warm))
        self._progress.tried(trial.label, log[-1])
        return log[-1]

    def _measure(self, step: Step, steps: int) -> tuple[dict[str, Reading], int]:
        def noted_step() -> object:
            self._is_in_step = True
            returned = step()
            self._is_in_step = False
            return returned

        def measure_once() -> dict[str, Reading]:
            readings = meter.measure(self.device, noted_step, self.limit)
            self.snapshot.after_step()
            return readings

        readings = measure_once()
        if self.device.needs_warm_up():
            steps = max(steps, 2)
        for _ in range(steps - 1):
            readings = measure_once()
            if any(reading.over_budget for reading in readings.values()):
                break
        return readings, steps

    def _judge(self, error: Exception, size: int, log: list[Attempt]) -> Outcome | None:
        """The outcome that `error` stands for. Raises it as it is, if neither the size nor batchfit is its cause."""
        verdict = classify(error, ignoring=self._callers_error)
        smaller_passed = any(each.fits and each.size < size for each in log)
        if size == 1 and log and isinstance(error, ValueError) and "more than 1 value" in str(error):
            return Outcome.KERNEL_LIMIT  # BatchNorm; the error worth showing is the one at size 2
        is_unrelated = verdict is Verdict.UNRELATED or (
            verdict is Verdict.MEMORY_IF_SMALLER_PASSES and not smaller_passed
        )
        if is_unrelated and not self._drops_an_instrument(error):
            raise error
        drop_tracebacks(error, ignoring=self._callers_error)
        if is_unrelated:
            return None
        self.error = error
        return Outcome.KERNEL_LIMIT if verdict is Verdict.KERNEL_LIMIT else Outcome.OUT_OF_MEMORY

    def _drops_an_instrument(self, error: Exception) -> bool:
        """Stop using one that may have caused `error`. If the step is at fault, it will fail again."""
        if isinstance(error, BatchFitError) or poisons_the_device(error):
            return False
        if self.device.is_instrumented and (not self._is_in_step or self.device.may_have_caused(error)):
            self.device.is_instrumented = False
            self.workload.run.notes.append(
                f"this step's memory could not be followed op by op ({type(error).__name__}), "
                "so the search went by coarser readings"
            )
            return True
        # This copies the frozen weights, which is too much to spend on a slip in the step's own code.
        return not is_raised_by_users_code(error) and self.snapshot.stop_watching()

    def roll_back(self) -> None:
        """Go back to where the real run will start. A failed step leaves half-made state, or poisoned weights."""
        gc.collect()
        self.snapshot.restore()
        self._get_ready()
        # Only now, since the state that was just dropped had pinned parts of the cache.
        self.device.release()
        self._primed = False

    def _get_ready(self) -> None:
        try:
            self.workload.ready()
        except Exception:
            if not self.snapshot.stop_watching():  # the user's hooks run here, and may not bear the watch
                raise
            self.roll_back()


@contextlib.contextmanager
def trials_on(workload: Workload, limit: int | None, margin: float, progress: Progress) -> Iterator[Trials]:
    """Trials inside the block leave no trace, however it ends."""
    workload.device.margin = margin
    try:
        with workload.staged(), workload.save() as snapshot:
            yield Trials(workload, snapshot, limit, progress)
    finally:
        # A poisoned context fails here too, which must not hide the error that poisoned it.
        with contextlib.suppress(Exception):
            workload.device.release()
        host_memory.trim()
