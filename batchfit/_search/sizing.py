"""One search from start to end: training, speed, validation, and agreement between ranks."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

from batchfit._core.errors import InputError, NotRestoredError, warn
from batchfit._core.options import Options
from batchfit._core.progress import Progress
from batchfit._core.result import LimitedBy
from batchfit._core.trial import Trial
from batchfit._core.units import parse_bytes
from batchfit._data.data import Harm, Mismatch
from batchfit._explain.nothing_fits import nothing_fits, refuse_if_hopeless
from batchfit._plan.history import Request
from batchfit._plan.rates import RateRule
from batchfit._plan.run import Run, Sizes
from batchfit._plan.space import Space, training_space
from batchfit._recovery.execution import Execution
from batchfit._recovery.way import Way
from batchfit._search import (
    accumulation,
    agreement,
    fitting,
    growth,
    in_parts,
    largest,
    long_row,
    notes,
    throughput,
    user_batches,
    validation,
)
from batchfit._search.bracket import UNCERTAIN_EDGE, Found, first_size, search
from batchfit._search.remembered import OutdatedError, Remembered
from batchfit._trial import meter
from batchfit._trial.oom import drop_tracebacks, poisons_the_device
from batchfit._trial.runner import Runner, trials_on
from batchfit._trial.workload import Workload


@dataclasses.dataclass(frozen=True)
class Limits:
    """What the trials showed. `Result` documents the fields."""

    #: The sizes of the batches that the trainer draws.
    sizes: Sizes
    #: The most rows in one pass through the model, and the passes for one of those batches.
    passes: tuple[int, int]
    val_batch_size: int | None
    max_fit: int
    limited_by: LimitedBy
    trials: tuple[Trial, ...]
    val_trials: tuple[Trial, ...]
    device: str
    budget_bytes: int | None
    throughput: tuple[tuple[int, float], ...]
    notes: tuple[str, ...]
    execution: Execution
    #: The size is not the user's own, and a batch's rows tell whether it has that size.
    has_countable_rows: bool = False


class _Answer(NamedTuple):
    fitted: fitting.Fitted
    val_size: int | None
    speeds: dict[int, float]


def find_limits(workload: Workload, request: Request, progress: Progress) -> Limits:
    run, remembered = workload.run, Remembered(may_recall=True)
    try:
        if limits := _with(remembered, workload, request, progress):
            return limits
    except Exception as error:
        if not remembered.is_at_hand or isinstance(error, NotRestoredError) or poisons_the_device(error):
            raise
        drop_tracebacks(error)
    workload.run = run
    limits = _with(Remembered(may_recall=False), workload, request, progress)
    assert limits
    return limits


def _with(remembered: Remembered, workload: Workload, request: Request, progress: Progress) -> Limits | None:
    """None if what was remembered holds no more."""
    workload.accumulates = request.expects_accumulation(workload.run)
    return workload.with_what_it_needs(lambda: _search(workload, request, progress, remembered))


def _refuse_what_cannot_work(run: Run, request: Request) -> None:
    options, effective = request.search_options, request.options.effective_batch_size
    if not request.kept and run.rows and isinstance(effective, int) and effective > run.rows:
        raise InputError(
            f"effective_batch_size={effective} is more than the {run.rows:,} rows of an epoch, "
            f"so no update would see that many. Use {run.rows - run.rows % run.devices} or less."
        )
    if options.val_batch_size == "keep" and run.validation and run.val_batch_size is None:
        raise InputError('val_batch_size="keep" needs validation data that has a batch size. Give a number.')
    training_space(options, run)
    if not request.history.restores_rate:
        RateRule(1, options.lr_scaling, run.optimizer).change(2)  # the user's own rule may not work at all


def _search(workload: Workload, request: Request, progress: Progress, remembered: Remembered) -> Limits | None:
    options = request.search_options
    agreement.refuse_unlike_ranks(workload)
    _refuse_what_cannot_work(workload.run, request)
    limit = None if options.memory_limit is None else parse_bytes(options.memory_limit, workload.device.total())
    refuse_if_hopeless(workload, options, limit)
    with trials_on(workload, limit, options, progress) as runner:
        remembered.open(runner, options, first_size(training_space(options, workload.run)))
        try:
            fitted, val_size, speeds = _settled(runner, request, progress, remembered)
            remembered.confirm(fitted.found)
        except OutdatedError:
            return None
        finally:
            workload.under_step = None
        found = fitted.found
        execution = in_parts.for_the_run(runner, found, options, fitted.execution)
        space = training_space(options, workload.run)
        sizes = space.sizes_at(space.maximum if found.limited_by == "own_batches" else found.size, workload.run)
        on_answer = notes.on_answer(runner, found, sizes, space, request)  # while the model is in training's mode
        is_resized = workload.has_executor and sizes.batch_size != workload.run.batch_size
        has_countable_rows = is_resized and in_parts.has_a_row_for_each_sample(workload.run.data, sizes.batch_size)
    remembered.save(sizes, has_way=execution.way != Way())
    answer = next(trial for trial in reversed(runner.training) if trial.batch_size == found.size)
    other_bound = notes.bound_beside_the_device(runner, found)
    is_imposed = request.kept and (
        (
            found.limited_by == "effective_batch_size"
            and sizes.effective_batch_size != request.options.effective_batch_size
        )
        or (found.limited_by == "max_batch_size" and found.size != request.options.max_batch_size)
    )
    passes, trials = fitted.passes if workload.has_executor else (sizes.batch_size, 1), runner.training
    if passes[1] > 1:
        trials = [dataclasses.replace(trial, batch_size=passes[0]) for trial in trials]
    ran = [trial.batch_size for trial in (*runner.set_aside, *trials) if trial.fits]
    return Limits(
        sizes,
        passes,
        val_size,
        max(ran) if passes[1] > 1 else found.max_fit,
        "earlier_run" if is_imposed else found.limited_by,
        tuple(trial.without_readings() for trial in (*runner.set_aside, *trials) if not trial.is_remembered),
        tuple(trial.without_readings() for trial in runner.validation if not trial.is_remembered),
        runner.device.name,
        None if other_bound else meter.budget_of(answer.readings, runner.device),
        tuple(sorted(speeds.items())),
        (*runner.notes, *found.notes, *other_bound, *on_answer, *remembered.note),
        execution,
        has_countable_rows,
    )


def _settled(runner: Runner, request: Request, progress: Progress, remembered: Remembered) -> _Answer:
    """A round ends early if it finds that the run will accumulate, or must keep the user's own batches."""
    workload, options = runner.workload, request.search_options
    opening: Sequence[int] = ()
    has_seen_step, continues = False, request.kept is not None
    while True:
        # Only now, since a trainer has just made its optimizers.
        space = training_space(options, workload.run)
        try:
            afresh = functools.partial(largest.largest_safe, runner, space, options, continues, opening)
            found = remembered.training_size(space, continues, afresh)
        except accumulation.WillAccumulateError:
            opening = accumulation.sizes_passed(runner)  # their kernels and compiled programs are there already
            accumulation.make_room(runner)
            continue
        if not has_seen_step and any(workload.ranks.gather(growth.changes_the_recipe(runner, space, found, request))):
            found, has_seen_step = growth.as_far_as_the_step_allows(runner, found, options), True
            if any(workload.ranks.gather(growth.shrinks_into_another_loss(runner, found, options))):
                workload.run = workload.run.keeping_user_batches(growth.NOT_SHRUNK)
                continue
        opening, space = (), training_space(options, workload.run)
        found, speeds = _fast_enough(runner, space, found, options, progress) if found else (None, {})
        is_fixed = bool(space.divides or workload.run.data.fixed)
        if workload.has_executor and (is_fixed or not all(workload.ranks.gather(found))):
            outcome = _with_the_executor(runner, request, space, found, remembered)
        else:
            outcome = _by_size_alone(runner, request, space, found, remembered)
        if outcome:
            return _Answer(*outcome, speeds)


def _with_the_executor(
    runner: Runner, request: Request, space: Space, on_this_rank: Found | None, remembered: Remembered
) -> tuple[fitting.Fitted, int | None] | None:
    workload, options = runner.workload, request.search_options
    found = agreement.least(workload, on_this_rank)
    if accumulation.lacks_room(runner, adds_up=found is not None and found.size < (space.divides or 0)):
        accumulation.make_room(runner)
        return None
    if isinstance(fitted := fitting.Fitting(runner, request, space, found, remembered).fitted(), Mismatch):
        workload.run = workload.run.keeping_user_batches(fitted.reason, fitted.forbids_parts)
        return None
    with_validation = _with_validation(runner, space, fitted.found, options, remembered, may_shrink=False)
    agreed, val_size, _ = agreement.agreed(runner, space, *with_validation, options, is_settled=True)
    return dataclasses.replace(fitted, found=agreed), val_size


def _by_size_alone(
    runner: Runner, request: Request, space: Space, on_this_rank: Found | None, remembered: Remembered
) -> tuple[fitting.Fitted, int | None] | None:
    """The size that memory allows, or else the user's own, if the run would not be theirs at another."""
    workload, options = runner.workload, request.search_options
    if on_this_rank is None:
        advice = fitting.what_would_fit(runner, request, space.at_least(1) or 1) if workload.can_recompute else ""
        on_row = None if space.minimum > 1 else long_row.on_the_longest(runner, lambda: runner.train_apart(1, 1).fits)
        raise nothing_fits(runner, space, advice, on_row) from runner.error
    with_validation = _with_validation(runner, space, on_this_rank, options, remembered, may_shrink=True)
    found, val_size, unequal = agreement.agreed(runner, space, *with_validation, options, is_settled=False)
    mismatches = workload.ranks.gather(unequal or user_batches.mismatch_at(runner, found.size))
    if mismatch := next(filter(None, mismatches), None):
        found = _unless_user_batches_are_kept(runner, space, found, mismatch, options)
        if workload.run.data.fixed and found.size != workload.run.batch_size and found.limited_by != "own_batches":
            return None
    if accumulation.lacks_room(runner, adds_up=found.size < (space.divides or 0)):
        accumulation.make_room(runner)
        return None
    return fitting.Fitted(found, Execution(), (found.size, 1)), val_size


def _unless_user_batches_are_kept(
    runner: Runner, space: Space, found: Found, mismatch: Mismatch, options: Options
) -> Found:
    workload, gather = runner.workload, runner.workload.ranks.gather
    user_size = workload.run.batch_size or 0
    # Batches that would mean something else at a smaller size are better split.
    is_split = mismatch.harm is Harm.MEANING and workload.has_executor
    needs_user_size = found.size != user_size and mismatch.harm is not Harm.FAILURE and not all(gather(is_split))
    if needs_user_size and not all(gather(_user_size_is_possible(runner, space, found, options))):
        warn(note := f"your own batch size of {user_size:,} cannot be kept here, though {mismatch.reason}")
        return dataclasses.replace(found, notes=(*found.notes, note))
    workload.run = workload.run.keeping_user_batches(mismatch.reason, mismatch.forbids_parts)
    return found


def _user_size_is_possible(runner: Runner, space: Space, found: Found, options: Options) -> bool:
    user_size = runner.workload.run.batch_size or 1
    if (space.divides or user_size) % user_size or not user_batches.is_safe_to_try(runner, user_size):
        return False
    draws = runner.draws
    if not (user_size <= UNCERTAIN_EDGE * found.limit or found.limited_by != "memory"):
        return False
    is_possible = user_batches.user_size_runs(runner, options)
    runner.draws = runner.draws if is_possible else draws
    return is_possible


def _fast_enough(
    runner: Runner, space: Space, found: Found, options: Options, progress: Progress
) -> tuple[Found, dict[int, float]]:
    if options.objective != "throughput" or found.limited_by == "own_batches":
        return found, {}
    runner.snapshot.stop_watching()  # it would add its own time to each op
    with runner.device.trial(survey=False):
        timer = throughput.step_timer(runner.workload, runner.draw, progress)
        fast, speeds = throughput.smallest_fast_size(timer, space, found.size)
    if fast < found.size and largest.trains(runner, fast, options):
        found = dataclasses.replace(found, size=fast, limited_by="throughput")
    return found, speeds


def _with_validation(
    runner: Runner, space: Space, found: Found, options: Options, remembered: Remembered, may_shrink: bool
) -> tuple[Found, int | None]:
    run = runner.workload.run
    remembered.confirm(found)  # validation's trials follow a train step, as the run's validation will
    if not run.validation:
        return found, None
    most = validation.validation_size(runner, found.size, options, remembered)
    val_size, val_notes = validation.with_the_same_rows(runner, most, options)
    kept = validation.on_what_it_keeps(runner, runner.workload.run.val_part_size or val_size)
    found = dataclasses.replace(found, notes=(*found.notes, *val_notes, *kept))
    shares_size = may_shrink and run.one_size_for_both and options.val_batch_size == "auto" and not run.data.fixed
    if not (shares_size and most == val_size < found.size) or run.validation.fixed:
        return found, val_size
    smaller = dataclasses.replace(space, maximum=val_size, capped_by="memory")
    if not (shared := search(runner.train, smaller, options) if smaller.at_least(1) else None):
        raise validation.does_not_fit(runner, f"fits {val_size:,} rows, less than any size allowed for training")
    note = "one attribute sizes both training and validation, and validation fits less"
    val_size, _ = validation.with_the_same_rows(runner, shared.size, options)
    return Found(shared.size, "memory", found.max_fit, found.limit, (*found.notes, note)), val_size
