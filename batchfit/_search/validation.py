"""Finds the size for validation, which may fit more rows than training or fewer."""

import dataclasses
import math

from batchfit._core.errors import MemoryLeakWarning, warn
from batchfit._core.options import Options
from batchfit._core.report import NothingFitsError
from batchfit._data.data import Harm
from batchfit._explain.kept import kept_by_validation
from batchfit._explain.reports import report_after
from batchfit._plan.run import Run
from batchfit._plan.space import Space, divisors
from batchfit._search import in_parts, user_batches
from batchfit._search.bracket import runs, search, surveying
from batchfit._search.remembered import Remembered
from batchfit._trial.runner import Runner


def _wanted_size(run: Run, training_size: int, options: Options) -> int:
    if isinstance(options.val_batch_size, int):
        return options.val_batch_size
    user_size = run.val_batch_size
    # Validating one row at a time is usually a need: rows of their own shapes, or a metric for each.
    is_chosen = options.val_batch_size == "keep" or run.val_size_is_chosen or (user_size == 1 and run.batch_size != 1)
    is_chosen = is_chosen or bool(run.data.fixed)  # what holds training to its size may hold validation too
    differs_from_training = run.batch_size and user_size != run.batch_size
    return (
        user_size if user_size and (is_chosen or (options.keeps_user_size and differs_from_training)) else training_size
    )


def validation_size(runner: Runner, training_size: int, options: Options, remembered: Remembered) -> int:
    run = runner.workload.run
    if run.validation and run.validation.fixed and run.val_batch_size:
        runner.error = None
        if not (_runs(runner, run.val_batch_size, options) or in_parts.for_validation(runner, options)):
            problem = f"does not fit in its own batches, which cannot be resized: {run.validation.fixed}"
            raise does_not_fit(runner, problem, "Make it with a smaller batch size.")
        return run.val_batch_size
    wanted, rows = _wanted_size(run, training_size, options), run.validation and run.validation.rows
    # A batch larger than the validation set never occurs.
    space = Space(1, min(wanted, math.ceil(rows / run.devices)) if rows else wanted, "dataset")
    is_fixed = options.val_batch_size != "auto"
    rules = dataclasses.replace(options, mode="auto", steps_per_trial=2, margin=0 if is_fixed else options.margin)
    runner.error = None
    try:
        found = remembered.validation_size(
            space, rules, lambda: search(surveying(runner.validate, rules), space, rules)
        )
    except Exception as error:
        if not _needs_user_size(error, runner, options):
            raise
        return validation_size(runner, training_size, options, remembered)
    if found is None:
        raise does_not_fit(runner, "does not fit at any batch size")
    size, user_size = found.size, min(run.val_batch_size or 0, space.maximum)
    if (
        options.keeps_user_size
        and size < user_size <= found.limit
        and runs(runner.validate, runner.validation, user_size, rules)
    ):
        return wanted if user_size == space.maximum else user_size
    if size == space.maximum:
        return wanted
    if is_fixed:
        problem = f"does not fit at its batch size of {wanted:,} ({size:,} does)"
        raise does_not_fit(runner, problem, 'Use val_batch_size="auto".')
    return size


def _runs(runner: Runner, size: int, options: Options) -> bool:
    run = runner.workload.run
    rows = run.validation and not run.validation.fixed and run.validation.rows
    return runs(runner.validate, runner.validation, min(size, math.ceil(rows / run.devices)) if rows else size, options)


def _needs_user_size(error: Exception, runner: Runner, options: Options) -> bool:
    """Whether validation runs at its own size, after it raised `error` at another. If so it is held to that."""
    run, tried = runner.workload.run, runner.last_size
    if not (
        run.validation and run.val_batch_size and user_batches.may_be_for_the_size(error, tried, run.val_batch_size)
    ):
        return False
    runner.roll_back()
    try:
        _runs(runner, run.val_batch_size, options)
    except Exception:
        return False
    fixed = dataclasses.replace(run.validation, fixed=user_batches.failure_in_words(error, tried))
    runner.workload.run = dataclasses.replace(runner.workload.run, validation=fixed)
    return True


def with_the_same_rows(runner: Runner, fitting: int, options: Options) -> tuple[int, list[str]]:
    """A size at which validation evaluates exactly the rows that it would have, and what to say of it."""
    run = runner.workload.run
    data, user_size = run.validation, run.val_batch_size
    assert data
    if data.fixed:
        return fitting, [f"validation keeps its own batches: {data.fixed}"]
    if user_size in (None, fitting) or not (mismatch := data.check(fitting * run.devices, True)):
        return fitting, []
    assert user_size
    has_failed = any(trial.batch_size <= user_size and not trial.fits for trial in runner.validation)
    if not has_failed and _runs(runner, user_size, options):
        return user_size, [f"validation keeps its own batches: {mismatch.reason}"]
    for size in reversed(divisors(user_size)):
        if size < fitting and not data.check(size * run.devices, True) and _runs(runner, size, options):
            return size, []
    if in_parts.for_validation(runner, options):
        return user_size, [f"validation keeps its own batches: {mismatch.reason}"]
    if mismatch.harm is Harm.FAILURE:
        raise does_not_fit(
            runner, f"does not fit at its own size, and {mismatch.reason}", "Make it with a smaller one."
        )
    warn(note := f"validation does not fit at its own batch size of {user_size:,}, and {mismatch.reason}")
    return fitting, [note]


def on_what_it_keeps(runner: Runner, size: int) -> list[str]:
    if (kept := kept_by_validation(runner, size)) is None:
        return []
    if not kept.fits:
        warn(kept.finding.message, MemoryLeakWarning)
    return [kept.in_short]


def does_not_fit(runner: Runner, problem: str, fix: str = "") -> NothingFitsError:
    largest = max(trial.batch_size for trial in runner.training if trial.fits)
    fix = fix or "Look for what the validation step keeps or computes that training does not, or shorten its rows."
    message = f"Training fits at batch size {largest:,}, but validation {problem}. {fix}"
    error = NothingFitsError(message, report_after(runner, largest))
    error.__cause__ = runner.error
    return error
