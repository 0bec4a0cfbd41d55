"""Runs trials on a workload, and puts everything back afterwards."""

import contextlib
import functools
import gc
import itertools
import sys
import time
from collections.abc import Callable, Hashable, Iterator, Sequence

from batchfit._core.errors import BatchFitError
from batchfit._core.options import Options
from batchfit._core.progress import Progress
from batchfit._core.trial import Outcome
from batchfit._trial import host_memory, meter
from batchfit._trial.device import Step
from batchfit._trial.frames import is_raised_by_users_code
from batchfit._trial.observation import Call
from batchfit._trial.oom import Verdict, classify, drop_tracebacks, is_batch_norm_on_one_row, poisons_the_device
from batchfit._trial.pipeline_state import save_pipeline
from batchfit._trial.ranks import Joint
from batchfit._trial.reading import MeasuredTrial, Reading
from batchfit._trial.snapshot import Snapshot
from batchfit._trial.unchanged import require_unchanged
from batchfit._trial.workload import Workload

#: A step that leaks, or that empties the cache itself, may never leave the cache the same twice.
_MOST_STEPS_TO_SETTLE = 16


def _is_over_budget(readings: dict[str, Reading]) -> bool:
    return any(reading.over_budget for reading in readings.values())


class Runner:
    def __init__(self, workload: Workload, snapshot: Snapshot, limit: int | None, progress: Progress) -> None:
        self.workload, self.device, self.snapshot, self.limit = workload, workload.device, snapshot, limit
        self.training: list[MeasuredTrial] = []
        self.validation: list[MeasuredTrial] = []
        #: Training trials that say nothing any more, since the step has become heavier.
        self.set_aside: list[MeasuredTrial] = []
        #: The framework's error at the smallest size that raised one.
        self.error: BaseException | None = None
        #: The step's own error, which was put down to its batch's size.
        self.step_error: BaseException | None = None
        self.last_size = 0
        #: How the executor runs the train steps, if it does. Each way has operations of its own.
        self.way: Hashable = None
        #: Each step of a training trial goes through the data's batches at these draws.
        self.draws = workload.run.data.trial_rows.heavy_draws
        self._progress = progress
        self._callers_error = sys.exception()
        self._instrument_failure: str | None = None
        self._has_stepped = self._is_in_step = False
        #: The size of the first trial, and what the model computed for such a batch before it.
        self._at_first: tuple[int, list[Call]] | None = None
        self._accumulated_at_first = workload.accumulates
        self._get_ready()

    @property
    def notes(self) -> tuple[str, ...]:
        notes = (*self.workload.run.notes, *self.snapshot.notes, *self.device.notes, *self.workload.ranks.notes)
        if self._instrument_failure is None:
            return notes
        cause = f"this step's memory could not be followed op by op ({self._instrument_failure})"
        return (*notes, f"{cause}, so the search went by coarser readings")

    def train(self, size: int, steps: int, survey: bool = False, confirming: bool = False) -> MeasuredTrial:
        if confirming and self._has_stepped:
            self.roll_back()
        is_warm, self._has_stepped = self._has_stepped, True
        # The first step makes the optimizer's state, and only the second one lives with it throughout.
        count = steps if is_warm else max(steps, 2)
        make_step = self._loop if confirming else self._single_step
        trial = self._try("batch", make_step, size, count, self.training, survey, is_warm)
        return trial or self.train(size, steps, survey, confirming)

    def train_apart(self, size: int, steps: int) -> MeasuredTrial:
        """Runs a trial from the run's start, which the search does not learn from."""
        self.roll_back()
        self._has_stepped, earlier = True, [trial for trial in self.training if trial.fits]
        return self._try("batch", self._loop, size, max(steps, 2), earlier) or self.train_apart(size, steps)

    def set_trials_aside(self) -> None:
        self.set_aside += self.training
        self.training.clear()

    @property
    def draw(self) -> int:
        """The draw that a step outside the trials uses."""
        return self.draws[-1]

    @property
    def validation_draws(self) -> Sequence[int]:
        assert self.workload.run.validation
        return self.workload.run.validation.trial_rows.heavy_draws

    def _single_step(self, size: int, draws: Sequence[int] = ()) -> Step:
        return self._on_draws(functools.partial(self.workload.train_once, size), draws or self.draws)

    def _loop(self, size: int) -> Step:
        return self._on_draws(self.workload.train_loop(size), self.draws)

    def _on_draws(self, step: Callable[[int], object], draws: Sequence[int]) -> Step:
        def steps() -> object:
            for draw in draws[:-1]:
                self.device.wait(step(draw))
            return step(draws[-1])

        return steps

    def look_at(self, size: int, draw: int) -> MeasuredTrial:
        """One more step at a size that has run, on another batch. The search does not learn from it."""
        make_step = functools.partial(self._single_step, draws=[draw])
        steps, self._has_stepped = 1 if self._has_stepped else 2, True
        trial = self._try("batch", make_step, size, steps, [], survey=True, is_shown=False)
        return trial or self.look_at(size, draw)

    def train_with_all_ranks(self, size: int, steps: int) -> Joint:
        """Trains from the start with real collectives. It measures nothing, as that may repeat a rank's step."""
        ranks = self.workload.ranks
        self.roll_back()
        self._progress.busy(f"batch {size:,} on all ranks")
        count = max(steps, 2, *ranks.gather(len(self.draws)))

        def work() -> None:
            step = self.workload.train_loop(size)
            for draw in itertools.islice(itertools.cycle(self.draws), count):
                self.device.wait(step(draw))

        with self.device.trial(survey=False):
            ending = ranks.in_lockstep(work)
        self.roll_back()
        return ending

    def validate(self, size: int, steps: int, survey: bool = False, confirming: bool = False) -> MeasuredTrial:
        """Every trial of validation starts as the run's will: after training."""
        if not self._has_stepped:
            self.train(min(trial.batch_size for trial in self.training if trial.fits), 1, survey=True)
        trial = self._try("validation batch", self._validation_step, size, steps, self.validation, survey)
        return trial or self.validate(size, steps, survey, confirming)

    def _validation_step(self, size: int) -> Step:
        not_started = [size]

        def step(draw: int) -> object:
            if not_started:
                self.workload.start_validation(not_started.pop())
            return self.device.run(self.workload.val_step(size, draw))

        return self._on_draws(step, self.validation_draws)

    def reorder(self, size: int, recompile: bool) -> MeasuredTrial:
        """A step that the search does not learn from, since its ops may be in another order."""
        if recompile:
            self.workload.forget_compiled()
        steps, self._has_stepped = 1 if self._has_stepped else 2, True
        earlier = [trial for trial in self.training if trial.fits]
        return self._try("op order at batch", self._single_step, size, steps, earlier) or self.reorder(size, recompile)

    def _try(
        self,
        label: str,
        make_step: Callable[[int], Step],
        size: int,
        steps: int,
        log: list[MeasuredTrial],
        survey: bool = False,
        is_warm: bool = False,
        is_shown: bool = True,
    ) -> MeasuredTrial | None:
        """None if an instrument was in the way. It is gone then, and the trial is to be run again."""
        self._progress.trying(label, size)
        self.first_calls(size)
        self.last_size, self._is_in_step = size, False
        self.device.subject = ((label, len(self.draws), self.way), size)
        started = time.perf_counter()
        readings: dict[str, Reading] = {}
        outcome: Outcome | None
        step = make_step(size)
        try:
            with self.device.trial(survey):
                readings, steps = self._measure(step, steps, is_loop=make_step == self._loop)
            outcome = Outcome.OVER_BUDGET if _is_over_budget(readings) else Outcome.FITS
        except Exception as error:
            outcome = self._judge(error, size, log)
        del step  # a loop holds its last output
        if outcome in (Outcome.FITS, Outcome.OVER_BUDGET):
            self.device.release()
        else:
            self.roll_back()
        if outcome is None:
            return None
        log.append(MeasuredTrial.of(size, outcome, steps, time.perf_counter() - started, readings, is_warm))
        if is_shown:
            self._progress.tried(label, log[-1])
        return log[-1]

    def _measure(self, step: Step, steps: int, is_loop: bool) -> tuple[dict[str, Reading], int]:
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
        if has_looked := self.device.only_looked:
            readings = measure_once()
        # An instrument does not see the release of what was made before it started, so it too needs a step.
        if has_looked or self.device.needs_warm_up():
            steps = max(steps, 2)
        for _ in range(steps - 1):
            readings = measure_once()
            if _is_over_budget(readings):
                break
        # Fragmentation can grow for several steps of a loop, and end it long after the second.
        if is_loop and not self.device.run_survives_errors:
            while self.device.cache_is_unsettled and steps < _MOST_STEPS_TO_SETTLE and not _is_over_budget(readings):
                readings, steps = measure_once(), steps + 1
        return readings, steps

    def _judge(self, error: Exception, size: int, log: list[MeasuredTrial]) -> Outcome | None:
        """The outcome that `error` stands for. Raises it as it is, if neither the size nor batchfit is its cause."""
        verdict = classify(error, ignoring=self._callers_error)
        smaller_passed = any(trial.fits and trial.batch_size < size for trial in log)
        if size == 1 and log and is_batch_norm_on_one_row(error):
            return Outcome.KERNEL_LIMIT  # BatchNorm; the error worth showing is the one at size 2
        is_unproven = verdict is Verdict.MEMORY_IF_SMALLER_PASSES and not smaller_passed
        is_unrelated = verdict is Verdict.UNRELATED or is_unproven
        if is_unrelated and not self._drops_an_instrument(error):
            if not isinstance(error, BatchFitError):
                error.add_note(f"batchfit was trying batch size {size:,}.")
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
        if not is_raised_by_users_code(error) and self.device.stop_looking():
            return True
        if self.device.is_instrumented and (not self._is_in_step or self.device.may_have_caused(error)):
            self.device.is_instrumented = False
            self._instrument_failure = type(error).__name__
            return True
        # This copies the frozen weights, which is too much to spend on a slip in the step's own code.
        return not is_raised_by_users_code(error) and self.snapshot.stop_watching()

    def first_calls(self, size: int) -> list[Call]:
        """What the model's modules computed before any trial, at the size of the first call of this."""
        if self._at_first is None and self.device.is_real:
            self._at_first = size, self._calls_at(size)
            self._restore()
        return self._at_first[1] if self._at_first else []

    def _calls_at(self, size: int) -> list[Call]:
        """The calls that the step gets through. A trial will meet any error again, and judge it."""
        calls, callers_error = list[Call](), sys.exception()
        self.workload.under_step, under_step = None, self.workload.under_step
        try:
            with self.device.trial(survey=True):
                self.workload.note_calls(size, calls)
        except Exception as error:
            if poisons_the_device(error):
                raise
            drop_tracebacks(error, ignoring=callers_error)
        finally:
            self.workload.under_step = under_step
        return calls

    def require_unchanged_model(self, may_fail: bool = False) -> None:
        """With `may_fail`, a state that cannot be put back is left for the saved copy to report as it ends."""
        size, before = self._at_first or (0, [])

        def look() -> list[Call]:
            with contextlib.suppress(*([Exception] if may_fail else [])):
                self._restore()
                return self._calls_at(size)
            return []

        # A trainer that accumulates divides the loss.
        accumulates, self.workload.accumulates = self.workload.accumulates, self._accumulated_at_first
        try:
            if before:
                require_unchanged(before, look)
        finally:
            self.workload.accumulates = accumulates

    def roll_back(self) -> None:
        """Go back to where the real run will start. A failed step leaves half-made state, or poisoned weights."""
        gc.collect()
        self._restore()
        self._has_stepped = False

    def _restore(self) -> None:
        self.snapshot.restore()
        self._get_ready()
        # Only now, since the state that was just dropped had pinned parts of the cache.
        self.device.release()

    def _get_ready(self) -> None:
        try:
            self.workload.ready()
        except Exception:
            if not self.snapshot.stop_watching():  # the user's hooks run here, and may not bear the watch
                raise
            self.roll_back()


@contextlib.contextmanager
def trials_on(workload: Workload, limit: int | None, options: Options, progress: Progress) -> Iterator[Runner]:
    """Trials inside the block leave no trace, however it ends."""
    workload.device.margin, workload.device.has_limit = options.margin, limit is not None
    try:
        with workload.ranks.searching(), workload.staged(), workload.save() as snapshot:
            for data in filter(None, (workload.run.data, workload.run.validation)):
                save_pipeline(data.source, snapshot)
            for root in options.state:
                snapshot.add(root, is_root=True)
            runner = Runner(workload, snapshot, limit, progress)
            try:
                yield runner
            except Exception as error:
                if not poisons_the_device(error):  # the user's run may go on
                    runner.require_unchanged_model(may_fail=True)
                raise
            runner.require_unchanged_model()
    finally:
        # A poisoned context fails here too, which must not hide the error that poisoned it.
        with contextlib.suppress(Exception):
            workload.device.release()
        host_memory.trim()
