"""How far a batch may grow before the run loses accuracy, and what to say when it goes further.

With the epochs fixed, a larger batch means fewer updates, and past some size no learning rate wins them back.
"""

from __future__ import annotations

import bisect
import dataclasses
import math
from dataclasses import dataclass

from batchfit._core.options import Options
from batchfit._plan.rates import rate_change, why_rate_cannot_follow
from batchfit._trial.forecast import LARGEST_BATCH
from batchfit._trial.workload import Length, MovingAverage, Run

#: A grown size is a multiple of this, which suits a card's matrix units.
GROWTH_STEP = 8
#: A run of D samples bears an effective batch of sqrt(D) over this. Settled by `make bench-quality ARGS=--sweep`.
_DIVISOR = 6
#: Longer plans are usually ended by hand, or by a callback that says nothing of when.
_MOST_EPOCHS = 100
#: After this many of its time constants, e**-10 of an average's first value is left in it.
_TIME_CONSTANTS = 10
_EXAMPLE_EPOCHS = (1, 10, 100)
_NO_EPOCHS_GIVEN = Length(1, "the number of epochs is not known")


@dataclass(frozen=True)
class Ceiling:
    #: Rows per device.
    size: int
    #: Completes "the size stops here because".
    reason: str


def own_size(options: Options, run: Run) -> int | None:
    """The rows that a batch of the user's own run has on one device."""
    size = run.batch_size or (options.base_batch_size or 0) // (run.devices * run.accumulation)
    return (min(size, math.ceil(run.rows / run.devices)) if run.rows else size) or None


def bearable(options: Options, run: Run) -> Ceiling:
    """The largest size that costs this run no accuracy. It is never below the user's own."""
    ceilings = [_by_training(run), *_by_rate(options, run), *(_by_average(each, run) for each in run.averages)]
    if rows := run.rows or run.rows_at_least:
        steps = options.min_steps_per_epoch
        ceilings.append(_per_device(rows / steps, run, f"an epoch keeps {steps} updates (min_steps_per_epoch)"))
    lowest = min(ceilings, key=lambda ceiling: ceiling.size)
    floor = own_size(options, run) or GROWTH_STEP
    return Ceiling(max(floor, lowest.size - lowest.size % GROWTH_STEP), lowest.reason)


def _per_device(effective_batch: float, run: Run, reason: str) -> Ceiling:
    return Ceiling(int(effective_batch / (run.devices * run.accumulation)), reason)


def _length(run: Run) -> Length:
    length = run.length or _NO_EPOCHS_GIVEN
    return Length(_MOST_EPOCHS, "later epochs are not counted") if length.epochs > _MOST_EPOCHS else length


def _samples(run: Run) -> float:
    """The samples that the run is sure to train on."""
    return (run.rows or run.rows_at_least or 0) * _length(run).epochs


def _by_training(run: Run) -> Ceiling:
    length, samples = _length(run), _samples(run)
    if not samples:
        return Ceiling(0, "the length of the data is not known" if length.epochs else length.doubt)
    reason = f"a larger one would leave too few updates in {samples:,.0f} samples"
    if length.doubt:
        reason += f" ({length.epochs:.3g} epoch{'s' * (length.epochs != 1)}, since {length.doubt})"
    elif not run.rows:
        reason += " (the length of the data is not known, and these were counted)"
    return _per_device(math.sqrt(samples) / _DIVISOR, run, reason)


def _by_rate(options: Options, run: Run) -> list[Ceiling]:
    base = options.base_batch_size or run.effective_batch_size
    if base is None:
        return []
    if obstacle := why_rate_cannot_follow(options.lr_scaling, run.optimizer):
        return [_per_device(base, run, f"the learning rate cannot follow ({obstacle})")]
    if options.max_lr_factor is None:
        return []

    def factor(effective_batch: int) -> float:
        return rate_change(base, effective_batch, options.lr_scaling, run.optimizer, None).factor

    # The user's own rule is asked only about batches that the run could have.
    candidates = range(base + 1, min(run.rows or run.rows_at_least or base, LARGEST_BATCH) + 1)
    followed = bisect.bisect_right(candidates, options.max_lr_factor, key=factor)
    if followed == len(candidates):
        return []
    return [_per_device(base + followed, run, f"the learning rate would pass max_lr_factor={options.max_lr_factor:g}")]


def _steps_to_settle(average: MovingAverage) -> int:
    return round(_TIME_CONSTANTS * average.interval / (1 - average.decay))


def _by_average(average: MovingAverage, run: Run) -> Ceiling:
    steps = _steps_to_settle(average)
    rows_per_update = _samples(run) / steps * (run.accumulation if average.follows_batches else 1)
    reason = f"{average.name} needs {steps:,} steps for its moving average to settle"
    return _per_device(rows_per_update, run, reason)


def cautions(options: Options, run: Run, size: int, accumulation: int) -> list[str]:
    """For a size that was chosen without regard to quality."""
    if not _samples(run):
        return []
    return _too_large(options, run, size, accumulation) + _unsettled_averages(options, run, size, accumulation)


def _too_large(options: Options, run: Run, size: int, accumulation: int) -> list[str]:
    advised = bearable(options, run)
    if size * accumulation <= advised.size * run.accumulation:
        return []
    asked, unit = f"batch size {size:,}", 1
    if accumulation != run.accumulation:
        asked, unit = f"an effective batch of {size * accumulation * run.devices:,}", run.accumulation * run.devices
    if run.length is None:
        sizes = [bearable(options, dataclasses.replace(run, length=Length(each))).size for each in _EXAMPLE_EPOCHS]
        advice = [f"{each * unit:,} for {epochs}" for each, epochs in zip(sizes, _EXAMPLE_EPOCHS, strict=True)]
        updates = math.ceil((run.batches_per_epoch(size) or 0) / accumulation)
        left = f" (this leaves {updates:,} update{'s' * (updates > 1)} per epoch)" if updates else ""
        return [
            f"{asked} is more than a short run can bear, and can cost accuracy{left}; batchfit advises "
            f"{advice[0]} epoch, {advice[1]} and {advice[2]}"
        ]
    loss = "can cost accuracy"
    if run.rows and run.batch_size and not _length(run).doubt:
        before, now = (
            math.ceil((run.batches_per_epoch(rows) or 0) / steps) * _length(run).epochs
            for rows, steps in ((run.batch_size, run.accumulation), (size, accumulation))
        )
        loss += f" (its updates fall from {before:,.0f} to {now:,.0f})"
    return [
        f"{asked} is more than this run can bear, and {loss}; batchfit advises {advised.size * unit:,} "
        f'(objective="quality"), because {advised.reason}'
    ]


def _unsettled_averages(options: Options, run: Run, size: int, accumulation: int) -> list[str]:
    """One line for each kind of average, since a model may have a hundred BatchNorm layers."""
    own, notes = own_size(options, run), dict[tuple[str, float], str]()
    if not own:
        return []
    for average in run.averages:
        rows = size if average.follows_batches else size * accumulation
        growth = rows / (own if average.follows_batches else own * run.accumulation)
        steps = _samples(run) / (rows * run.devices)
        if growth > 1 and steps < _steps_to_settle(average):
            when = " an epoch; in a run that has fewer," if run.length is None else ";"
            new_share = float(f"{1 - average.decay**growth:.2g}")
            value = new_share if average.is_set_by_new_share else 1 - new_share
            notes.setdefault(
                (average.setting, average.decay),
                f"{average.name} needs {_steps_to_settle(average):,} steps for its moving average to settle, and "
                f"gets {steps:,.0f}{when} use {average.setting}={value:.6g} there and in any others like it",
            )
    return list(notes.values())
