"""Sizes the parts of validation batches that cannot be resized and do not fit, and tells the run what was sized."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

from batchfit._core.options import Options
from batchfit._data.batches import SEVERAL_ROWS_FOR_EACH, CannotSplitError, rows_of
from batchfit._data.data import Data
from batchfit._data.nodes import Batch
from batchfit._data.padding import shapes_of
from batchfit._recovery.capacity import Capacity
from batchfit._recovery.execution import Execution
from batchfit._recovery.parts import Part, Slice, split_by_user
from batchfit._search.bracket import Found, runs
from batchfit._trial import meter
from batchfit._trial.oom import poisons_the_device
from batchfit._trial.runner import Runner

_NO_ROOM = "XLA uses the weights up in each step, and there is no room to keep them, so an error would end the run"


def refusal(runner: Runner, options: Options) -> str | None:
    """Why a step would go wrong on a part of a batch, without an error."""
    run = runner.workload.run
    if options.split_batch or not (runner.workload.can_split or runner.workload.has_executor):
        return None
    if run.forbids_parts:
        return run.data.fixed
    return SEVERAL_ROWS_FOR_EACH if _rows_for_each_sample(run.data) > 1 else None


def _rows_for_each_sample(data: Data, *other_sizes: int) -> float:
    """0 where that cannot be told."""
    try:
        ratios = {rows_of(data.batch(size)) / size for size in (2, 3, *other_sizes)}
    except Exception:  # its rows cannot be told, or it makes batches of its own size only
        return 0
    return ratios.pop() if len(ratios) == 1 else 0


def has_a_row_for_each_sample(data: Data, size: int) -> bool:
    """Trial batches cannot show it where they hold the longest samples joined, or the rows of `sample=`."""
    return not (data.trial_rows.unpadded or data.sample_rows) and _rows_for_each_sample(data, size) == 1


def _as_part(batch: Batch, options: Options) -> Part:
    return split_by_user(batch, options.split_batch) if options.split_batch else Slice.of(batch)


def _can_be_split(data: Data, user_size: int | None, options: Options) -> bool:
    if user_size is None or (not options.split_batch and _rows_for_each_sample(data) > 1):
        return False
    try:
        return _as_part(data.batch(user_size), options).rows > 1
    except CannotSplitError:
        return False


def _cut_from_user_batches(data: Data, user_size: int, options: Options) -> Data:
    """Whose smaller batches are parts of its own, as the run will cut them."""

    def batch(size: int, draw: int) -> Any:
        whole = data.batch(user_size, draw)
        if size >= user_size:
            return whole
        parts = _as_part(whole, options).split(math.ceil(user_size / size))
        return max(parts, key=lambda part: part.weight).batch

    return dataclasses.replace(data, trial_rows=dataclasses.replace(data.trial_rows, batch=batch))


def _first_half_that(fits: Callable[[int], bool], user_size: int, runner: Runner) -> int | None:
    size = user_size
    while size > 1:
        size = math.ceil(size / 2)
        try:
            if fits(size):
                return size
        except Exception as error:
            if poisons_the_device(error):
                raise
            runner.roll_back()
            return None  # the step works on whole batches only
    return None


def for_validation(runner: Runner, options: Options) -> bool:
    """Whether validation's own batches fit in parts. If so, the run notes their size."""
    run = runner.workload.run
    data, user_size = run.validation, run.val_batch_size
    if not (data and user_size and runner.workload.can_split and _can_be_split(data, user_size, options)):
        return False
    runner.workload.run = run = dataclasses.replace(run, validation=_cut_from_user_batches(data, user_size, options))
    if size := _first_half_that(
        lambda size: runs(runner.validate, runner.validation, size, options), user_size, runner
    ):
        note = f"validation's batches do not fit, so each is run in parts of {size:,} rows"
        runner.workload.run = dataclasses.replace(run, val_part_size=size).with_note(note)
    return size is not None


def for_the_run(runner: Runner, found: Found, options: Options, fitted: Execution) -> Execution:
    workload, run, capacity = runner.workload, runner.workload.run, {}
    answer = next(trial for trial in reversed(runner.training) if trial.batch_size == found.size)
    if not workload.survives_errors(meter.spare_bytes(answer.readings)) and not fitted.way.has_parts:
        workload.run = run.with_note(_NO_ROOM)
        capacity["training"] = Capacity.of(run.data.batch(found.size, draw) for draw in runner.draws)
    if run.validation and run.val_part_size:
        draws = run.validation.trial_rows.heavy_draws
        capacity["validation"] = Capacity.of(run.validation.batch(run.val_part_size, draw) for draw in draws)
    is_cut = options.by_length and workload.has_executor and not run.data.trial_rows.unpadded
    longest = shapes_of(run.data.batch(found.size, runner.draws[0])) if is_cut else None
    return dataclasses.replace(fitted, capacity=capacity, refusal=refusal(runner, options), longest=longest)
