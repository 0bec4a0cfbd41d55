"""Finds the largest size that trains as a whole batch, with its margin, or that the user's own size stands."""

import dataclasses
import traceback
from collections.abc import Sequence

from batchfit._core.options import Options
from batchfit._core.report import NothingFitsError
from batchfit._data.batches import LARGEST_BATCH
from batchfit._data.heaviest import RARE_EPOCHS
from batchfit._data.rows import RARE_DRAWS
from batchfit._explain.nothing_fits import fixed_batch, nothing_fits
from batchfit._explain.reports import report_after
from batchfit._plan.space import Space, training_space
from batchfit._search import accumulation, content, orders, user_batches
from batchfit._search.bracket import UNCERTAIN_EDGE, Found, runs, search, surveying
from batchfit._trial.forecast import Forecast
from batchfit._trial.runner import Runner


def trains(runner: Runner, size: int, options: Options) -> bool:
    return runs(runner.train, runner.training, size, options)


def largest_safe(
    runner: Runner, space: Space, options: Options, continues: bool, opening: Sequence[int]
) -> Found | None:
    if runner.workload.run.data.fixed:
        return _user_size(runner, options)
    try:
        trials = accumulation.watched_trials(runner, space, options)
        found = search(trials, space, options, opening, runner.workload.outlives_errors)
    except accumulation.WillAccumulateError:
        raise
    except Exception as error:
        if reason := user_batches.reason_from(error, runner, options):
            runner.workload.run, runner.step_error = runner.workload.run.keeping_user_batches(reason), error
            traceback.clear_frames(error.__traceback__)
            return _user_size(runner, options)
        if report := fixed_batch(runner, error):
            raise NothingFitsError(report.findings[0].message, report) from error
        raise
    found = found and content.for_heavier_batches(runner, space, found, options)
    if found is None:
        return None
    # An earlier run's size has its margin from the first search, and the user's own is no riskier than without us.
    top = space.at_most(space.maximum)
    settled = top if continues else space.user_size
    if not _stays_at(settled, found, runner, space, options):
        found = _in_any_order(runner, space, found, options)
    if settled and _stays_at(settled, found, runner, space, options):
        limited_by = space.capped_by if settled == top and space.capped_by else found.limited_by
        return Found(settled, limited_by, max(found.max_fit, settled), max(found.limit, settled), found.notes)
    return _keep_users_size_if_real_batches_fit(runner, space, found, options)


def _user_size(runner: Runner, options: Options) -> Found | None:
    run = runner.workload.run
    space = training_space(options, run)
    has_failed = (
        bool(runner.training) and runner.training[-1].batch_size == space.maximum and not runner.training[-1].fits
    )
    may_run = not has_failed and (
        user_batches.is_safe_to_try(runner, space.maximum) or not runner.workload.has_executor
    )
    if may_run and user_batches.user_size_runs(runner, options):
        max_fit = max(trial.batch_size for trial in runner.training if trial.fits)
        return Found(space.maximum, "own_batches", max_fit, max_fit)
    if runner.workload.has_executor:
        return None
    raise NothingFitsError(
        f"Your own batches of {space.maximum:,} do not fit, and they cannot be resized: {run.data.fixed}. "
        "Make the data with a smaller batch size.",
        report_after(runner, space.maximum),
    ) from runner.error


def _keep_users_size_if_real_batches_fit(runner: Runner, space: Space, found: Found, options: Options) -> Found:
    """Unpadded rows are sized for the heaviest all in one batch. Up to the user's size, real batches are enough."""
    run, draws = runner.workload.run, runner.draws
    user_size, unpadded = run.batch_size, run.data.trial_rows.unpadded
    if not (
        unpadded and user_size and found.size < user_size == space.at_most(user_size) and found.limited_by == "memory"
    ):
        return found
    if unpadded.likely_share(user_size, found.limit) <= UNCERTAIN_EDGE and user_batches.user_size_runs(runner, options):
        return Found(user_size, "memory", max(user_size, found.max_fit), max(user_size, found.limit), found.notes)
    worst_cases, runner.training, runner.draws = runner.training, [], RARE_DRAWS
    drawn = search(
        surveying(runner.train, options), dataclasses.replace(space, maximum=user_size - 1, capped_by="memory"), options
    )
    if drawn and drawn.size > found.size:
        runner.set_aside += worst_cases
        note = f"rows differ in size, and the size is for the heaviest batch that {RARE_EPOCHS} epochs would draw"
        return dataclasses.replace(drawn, notes=(*found.notes, note))
    runner.set_trials_aside()
    runner.training, runner.draws = worst_cases, draws
    return found


def _stays_at(size: int | None, found: Found, runner: Runner, space: Space, options: Options) -> bool:
    """Whether `size` runs, where the search has come out at it or just below."""
    if size is None or space.at_most(size) != size or size < found.size:
        return False
    if size > found.max_fit:
        forecast = Forecast(runner.training, found.max_fit)
        may_fit = size <= UNCERTAIN_EDGE * found.limit or size <= forecast.limit < LARGEST_BATCH
        has_failed = any(trial.batch_size <= size and not trial.fits for trial in runner.training)
        if has_failed or not may_fit or size > forecast.safe:
            return False
    return trains(runner, size, options)


def _in_any_order(runner: Runner, space: Space, found: Found, options: Options) -> Found:
    size, reason = orders.for_any_order(runner, space, found, options.margin)
    if size == found.size:
        return found
    lower = dataclasses.replace(space, maximum=size, capped_by="memory")
    if not trains(runner, size, options):
        if not (smaller := search(runner.train, lower, options)):
            raise nothing_fits(runner, lower) from runner.error
        size = smaller.size
    return Found(size, "memory", found.max_fit, found.limit, (reason,))
