"""Finds the size for validation, which may fit more rows than training or fewer."""

import dataclasses
import math

from batchfit._core.options import Options
from batchfit._core.report import NothingFitsError
from batchfit._explain import explain
from batchfit._plan.run import Run
from batchfit._plan.space import Space
from batchfit._search.bracket import runs, search, surveying
from batchfit._trial.runner import Runner


def _wanted_size(run: Run, training_size: int, options: Options) -> int:
    if isinstance(options.val_batch_size, int):
        return options.val_batch_size
    own = run.val_batch_size
    # Validating one row at a time is usually a need: rows of their own shapes, or a metric for each.
    is_chosen = options.val_batch_size == "keep" or run.val_size_is_chosen or (own == 1 and run.batch_size != 1)
    differs_from_training = run.batch_size and own != run.batch_size
    return own if own and (is_chosen or (options.keeps_own_size and differs_from_training)) else training_size


def validation_size(runner: Runner, training_size: int, options: Options) -> int:
    run = runner.workload.run
    wanted, rows = _wanted_size(run, training_size, options), run.validation and run.validation.rows
    # A batch larger than the validation set never occurs.
    space = Space(1, min(wanted, math.ceil(rows / run.devices)) if rows else wanted, "dataset")
    is_fixed = options.val_batch_size != "auto"
    rules = dataclasses.replace(options, mode="auto", steps_per_trial=2, margin=0 if is_fixed else options.margin)
    runner.error = None
    found = search(surveying(runner.validate, rules), space, rules)
    if found is None:
        raise does_not_fit(runner, "does not fit at any batch size")
    size, own = found.size, min(run.val_batch_size or 0, space.maximum)
    if options.keeps_own_size and size < own <= found.max_fit and runs(runner.validate, runner.validation, own, rules):
        return wanted if own == space.maximum else own
    if size == space.maximum:
        return wanted
    if is_fixed:
        problem = f"does not fit at its batch size of {wanted:,} ({size:,} does)"
        raise does_not_fit(runner, problem, 'Use val_batch_size="auto".')
    return size


def does_not_fit(runner: Runner, problem: str, fix: str = "") -> NothingFitsError:
    largest = max(trial.batch_size for trial in runner.training if trial.fits)
    fix = fix or "Look for what the validation step keeps or computes that training does not, or shorten its rows."
    message = f"Training fits at batch size {largest:,}, but validation {problem}. {fix}"
    error = NothingFitsError(message, explain.report_after(runner, largest))
    error.__cause__ = runner.error
    return error
