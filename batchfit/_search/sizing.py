"""One search from start to end: training, speed, validation, agreement between ranks, and the rate."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

from batchfit._core.attempt import Attempt
from batchfit._core.errors import BatchFitError, InputError, NothingFitsError
from batchfit._core.options import Options
from batchfit._core.progress import Progress
from batchfit._core.result import Result
from batchfit._core.units import parse_bytes
from batchfit._explain import explain
from batchfit._plan.rates import rate_change
from batchfit._plan.record import Record
from batchfit._plan.space import Space, training_space
from batchfit._search import orders, throughput
from batchfit._search.bracket import SURVEY_SIZES, Found, TrySize, search
from batchfit._search.summary import Sizes, summarise
from batchfit._trial.forecast import LARGEST_BATCH, Forecast
from batchfit._trial.runner import Trials, trials_on
from batchfit._trial.workload import Run, Workload

Value = TypeVar("Value")
#: A search may stop this far short of the boundary, so a size within it may yet fit.
_UNCERTAIN_EDGE = 1.15


def find_sizes(workload: Workload, options: Options, progress: Progress, earlier: Record | None = None) -> Result:
    """The sizes of an `earlier` run are checked, not searched for again."""
    result = _find_sizes(workload, options, progress, earlier)
    # Accumulation takes memory, and is left out of the trials until it turns out to be needed.
    if result.accumulation_steps > 1 and workload.expect_accumulation():
        result = _find_sizes(workload, options, progress, earlier)
    is_as_asked = result.effective_batch_size == options.effective_batch_size
    if earlier and result.limited_by in ("effective_batch_size", "max_batch_size") and not is_as_asked:
        return dataclasses.replace(result, limited_by="earlier_run")
    return result


def _find_sizes(workload: Workload, options: Options, progress: Progress, earlier: Record | None) -> Result:
    run = workload.run
    if earlier:
        options = _continuing(options, run, earlier)
    elif run.rows and isinstance(options.effective_batch_size, int) and options.effective_batch_size > run.rows:
        raise InputError(
            f"effective_batch_size={options.effective_batch_size} is more than the {run.rows:,} rows of an epoch, "
            f"so no update would see that many. Use {run.rows - run.rows % run.devices} or less."
        )
    if options.val_batch_size == "keep" and run.validates and run.val_batch_size is None:
        raise InputError('val_batch_size="keep" needs validation data that has a batch size. Give a number.')
    together(workload, lambda: training_space(options, run))
    # A rule of the user's that cannot work should fail now, and not after the search.
    rate_change(1, 2, options.lr_scaling, run.optimizer, None)
    limit = None if options.memory_limit is None else parse_bytes(options.memory_limit, workload.device.total())
    together(workload, lambda: explain.refuse_if_hopeless(workload, options, limit))
    with trials_on(workload, limit, options.margin, progress) as trials:
        # Again, since a trainer makes its optimizers only now.
        space = together(workload, lambda: training_space(options, run))
        sizes = together(workload, lambda: _search_alone(trials, space, options, progress, earlier))
        sizes = _agree(trials, sizes, options)
    return summarise(trials, sizes, space, options, continues=earlier is not None)


def _continuing(options: Options, run: Run, earlier: Record) -> Options:
    """The same effective batch as before, by accumulation if this device is smaller."""
    if earlier.effective_batch_size % run.devices:
        raise InputError(
            f"This run has trained with {earlier.effective_batch_size:,} samples per update, which cannot be split "
            f"evenly over {run.devices} devices. Resume on a number of devices that divides it."
        )
    return dataclasses.replace(
        options,
        effective_batch_size=earlier.effective_batch_size,
        max_batch_size=min(earlier.batch_size, options.max_batch_size or earlier.batch_size),
        min_batch_size=1,
        multiple_of=1,
        mode="auto",
        objective="memory",
    )


def together(workload: Workload, work: Callable[[], Value]) -> Value:
    """Do `work` on every rank. If it fails on one it fails on all, so that none waits for ever."""
    try:
        value = work()
    except Exception as error:
        workload.gather((isinstance(error, NothingFitsError), f"{type(error).__name__}: {error}"))
        raise
    failures: Sequence[tuple[bool, str] | None] = workload.gather(None)
    for rank, failure in enumerate(failures):
        if failure:
            kind = NothingFitsError if failure[0] else BatchFitError
            raise kind(f"The batch size search failed on rank {rank}. {failure[1]}")
    return value


def _surveying(run: Callable[..., Attempt], options: Options) -> TrySize:
    """Marks the first few trials of a search as a survey, unless one of them may be the answer."""
    sizes: list[int] = []

    def attempt(size: int, steps: int, *, confirming: bool) -> Attempt:
        sizes.append(size)
        is_early = options.mode == "auto" and len(sizes) <= SURVEY_SIZES
        return run(size, steps, survey=is_early and not confirming, confirming=confirming)

    return attempt


def _search_alone(trials: Trials, space: Space, options: Options, progress: Progress, earlier: Record | None) -> Sizes:
    workload, top = trials.workload, space.at_most(space.maximum)
    try:
        found = search(_surveying(trials.train, options), space, options)
    except Exception as error:
        if report := explain.fixed_batch(trials, error):
            raise NothingFitsError(report.findings[0].message, report) from error
        raise
    if found is None:
        raise explain.nothing_fits(trials, space) from trials.error
    # An earlier run's size has its margin from the first search, and the user's own is no riskier than without us.
    settled = top if earlier else space.own_size
    if not _stays_at(settled, found, trials, space, options):
        found = _in_any_order(trials, space, found, options)
    if settled and _stays_at(settled, found, trials, space, options):
        limited_by = space.capped_by if settled == top and space.capped_by else found.limited_by
        found = Found(settled, limited_by, max(found.max_fit, settled))
    speeds: dict[int, float] = {}
    if options.objective == "throughput":
        trials.snapshot.stop_watching()  # it would add its own time to each op
        with workload.device.trial(survey=False):
            timer = throughput.step_timer(workload, progress)
            fast, speeds = throughput.smallest_fast_size(timer, space, found.size)
        if fast < found.size and _runs(trials.train, trials.training, fast, options):
            found = Found(fast, "throughput", found.max_fit)
    if not workload.run.validates:
        return Sizes(found, None, speeds)
    val_size = _validation_size(trials, found.size, options)
    if workload.run.one_size_for_both and options.val_batch_size == "auto" and val_size < found.size:
        smaller = dataclasses.replace(space, maximum=val_size, capped_by="memory")
        if not (shared := search(trials.train, smaller, options) if smaller.at_least(1) else None):
            raise _validation_error(trials, f"fits {val_size:,} rows, less than any size allowed for training")
        workload.run.notes.append("one attribute sizes both training and validation, and validation fits less")
        found, val_size = Found(shared.size, "memory", found.max_fit), shared.size
    return Sizes(found, val_size, speeds)


def _stays_at(size: int | None, found: Found, trials: Trials, space: Space, options: Options) -> bool:
    """Whether `size` runs, where the search has come out at it or just below."""
    if size is None or space.at_most(size) != size or size < found.size:
        return False
    if size > found.max_fit:
        forecast = Forecast(trials.training, found.max_fit)
        may_fit = size <= _UNCERTAIN_EDGE * found.max_fit or size <= forecast.limit < LARGEST_BATCH
        has_failed = any(each.size <= size and not each.fits for each in trials.training)
        if has_failed or not may_fit or size > forecast.safe:
            return False
    return _runs(trials.train, trials.training, size, options)


def _in_any_order(trials: Trials, space: Space, found: Found, options: Options) -> Found:
    size = orders.size_for_any_order(trials, space, found, options.margin)
    if size == found.size:
        return found
    lower = dataclasses.replace(space, maximum=size, capped_by="memory")
    if not _runs(trials.train, trials.training, size, options):
        if not (fitting := search(trials.train, lower, options)):
            raise explain.nothing_fits(trials, lower) from trials.error
        size = fitting.size
    return Found(size, "memory", found.max_fit)


def _runs(run: TrySize, log: list[Attempt], size: int, options: Options) -> bool:
    steps = options.steps_per_trial
    return any(each.confirms(size, steps) for each in log) or run(size, steps, confirming=True).fits


def _validation_size(trials: Trials, training_size: int, options: Options) -> int:
    run = trials.workload.run
    # Validating one row at a time is usually a need: rows of their own shapes, or a metric for each.
    is_chosen = run.val_size_is_chosen or run.val_batch_size == 1 != run.batch_size
    if options.keeps_own_size and run.batch_size and run.val_batch_size not in (None, run.batch_size):
        is_chosen = True
    start = run.val_batch_size if is_chosen else training_size
    asked = {"auto": start, "keep": run.val_batch_size}.get(str(options.val_batch_size), options.val_batch_size)
    assert isinstance(asked, int)
    # A batch larger than the validation set never occurs.
    space = Space(1, min(asked, math.ceil(run.val_rows / run.devices)) if run.val_rows else asked, "dataset")
    fixed = options.val_batch_size != "auto"
    rules = dataclasses.replace(options, mode="auto", steps_per_trial=2, margin=0 if fixed else options.margin)
    trials.error = None
    found = search(_surveying(trials.validate, rules), space, rules)
    if found is None:
        raise _validation_error(trials, "does not fit at any batch size")
    if found.size == space.maximum:
        return asked
    own = min(run.val_batch_size or 0, space.maximum)
    if (
        options.keeps_own_size
        and found.size < own <= found.max_fit
        and _runs(trials.validate, trials.validation, own, rules)
    ):
        return asked if own == space.maximum else own
    if fixed:
        problem = f"does not fit at its batch size of {asked:,} ({found.size:,} does)"
        raise _validation_error(trials, problem, 'Use val_batch_size="auto".')
    return found.size


def _validation_error(trials: Trials, problem: str, fix: str = "") -> NothingFitsError:
    largest = max(each.size for each in trials.training if each.fits)
    fix = fix or "Look for what the validation step keeps or computes that training does not, or shorten its rows."
    error = NothingFitsError(f"Training fits at batch size {largest:,}, but validation {problem}. {fix}")
    error.report = explain.report_after(trials, largest)
    error.__cause__ = trials.error
    return error


def _agree(trials: Trials, own: Sizes, options: Options) -> Sizes:
    """The smallest sizes of all ranks, once they have run on this one too."""
    everyones = trials.workload.gather(own)
    found = min((each.found for each in everyones), key=lambda each: each.size)
    val_size = min((each.val_size for each in everyones if each.val_size), default=None)

    def confirm() -> None:
        if not _runs(trials.train, trials.training, found.size, options):
            raise BatchFitError(
                f"Batch size {found.size:,} failed here although {own.found.size:,} had run. "
                "Something else is taking memory on this device; set memory_limit to leave it room."
            ) from trials.error

    together(trials.workload, confirm)
    return Sizes(found, val_size, own.speeds)
