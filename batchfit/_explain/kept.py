"""Memory that validation keeps from batch to batch, which no one step shows and no batch size changes."""

import dataclasses
import math

from batchfit._core.report import Finding
from batchfit._core.units import format_bytes
from batchfit._explain.growth import kept_by
from batchfit._trial import meter
from batchfit._trial.oom import is_oom
from batchfit._trial.reading import DEVICE
from batchfit._trial.runner import Runner

_WORTH_SAYING = 1 << 20
#: Where the set's length is not known, it is judged as if it had so many rows.
_ROWS_IF_UNKNOWN = 10_000


@dataclasses.dataclass(frozen=True)
class Kept:
    bytes_per_row: float
    #: Those of one device.
    rows: int | None
    #: What is left beside a validation step.
    room: int | None

    @property
    def fits(self) -> bool:
        return self.rows is None or self.room is None or self.bytes_per_row * self.rows <= self.room

    @property
    def in_short(self) -> str:
        amount = format_bytes(self.bytes_per_row * (self.rows or _ROWS_IF_UNKNOWN))
        over = f"over its {self.rows:,} rows" if self.rows else f"for every {_ROWS_IF_UNKNOWN:,} rows"
        verdict = "" if self.fits else f", and only {format_bytes(max(0, self.room or 0))} is free"
        return f"validation keeps memory from batch to batch: about {amount} {over}{verdict}"

    @property
    def finding(self) -> Finding:
        return Finding(
            "validation_keeps",
            f"V{self.in_short[1:]}. No batch size changes that. Look for outputs that each step adds to a list or a "
            "metric, and reduce them to numbers in the step, or move them off the device.",
        )


def kept_by_validation(runner: Runner, size: int) -> Kept | None:
    """Runs a few more steps, at the largest size up to `size` that has run."""
    run = runner.workload.run
    passed = [trial for trial in runner.validation if trial.fits and trial.batch_size <= size]
    if not (passed and run.validation and runner.device.is_real):
        return None
    trial = max(reversed(passed), key=lambda trial: trial.batch_size)
    rows = run.validation.rows and math.ceil(run.validation.rows / run.devices)
    least = _WORTH_SAYING * trial.batch_size / (rows or _ROWS_IF_UNKNOWN)
    budget, reading = meter.budget_of(trial.readings, runner.device), trial.readings.get(DEVICE)
    room = (runner.limit or budget or 0) - reading.peak if reading and (runner.limit or budget) else None
    try:
        per_step = _kept_per_step(runner, trial.batch_size, least)
    except Exception as error:
        if not is_oom(error):
            raise
        per_step, room = max(least, room or 0), 0  # the same step ran a moment ago
    else:
        if per_step < least:
            return None
    runner.roll_back()
    return Kept(per_step / trial.batch_size, rows, room)


def _kept_per_step(runner: Runner, size: int, least: float) -> float:
    workload, device, draw = runner.workload, runner.device, runner.validation_draws[-1]
    with device.trial(survey=True):
        workload.start_validation(size)
        (kept,) = kept_by(lambda: workload.val_step_with_hook(size, draw)(), device, [(device.held, least)], repeats=3)
    return kept
