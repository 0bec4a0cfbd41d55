"""Where not even one row fits, and rows differ in length: which row that is, and how long it could be."""

import dataclasses
from collections.abc import Callable

from batchfit._data.batches import shortened, width_of
from batchfit._recovery.long_row import longest_that_fits, on_a_long_row
from batchfit._trial.oom import poisons_the_device
from batchfit._trial.runner import Runner


def on_the_longest(runner: Runner, fits: Callable[[], bool]) -> str | None:
    """`fits` runs trials. None if no shorter row fits either."""
    run = runner.workload.run
    rows = run.data.trial_rows
    if rows.longest_index is None or run.devices > 1:  # other ranks would not take part in these trials
        return None

    def fits_at(length: int) -> bool:
        short = dataclasses.replace(rows, batch=lambda size, draw: shortened(rows.batch(size, draw), slice(length)))
        runner.workload.run = dataclasses.replace(run, data=dataclasses.replace(run.data, trial_rows=short))
        try:
            return fits()
        except Exception as error:  # a step may need its rows as they are
            if poisons_the_device(error):
                raise
            runner.roll_back()
            return False

    length, error = width_of(rows.batch(1, runner.draws[0])), runner.error
    try:
        fitting = longest_that_fits(length, fits_at)
    finally:
        runner.workload.run, runner.workload.under_step, runner.way, runner.error = run, None, None, error
    return on_a_long_row(f"Row {rows.longest_index} of the training data", length, fitting) if fitting else None
