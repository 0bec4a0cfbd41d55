"""How far a batch may grow before the run loses accuracy, and what to say when it goes further.

With the epochs fixed, a larger batch means fewer updates, and past some size no learning rate wins them back.
"""

import bisect
import dataclasses
import math
from dataclasses import dataclass

from batchfit._core.options import Options
from batchfit._core.units import counted
from batchfit._data.batches import LARGEST_BATCH
from batchfit._plan.rates import RateRule
from batchfit._plan.run import Length, MovingAverage, Run, Sizes

#: A grown size is a multiple of this, which suits a card's matrix units.
GROWTH_STEP = 8
#: A run of D samples bears an effective batch of sqrt(D) over this. Tuned on a CPU, with
#: `make bench-quality ARGS=--sweep`.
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


def user_size(options: Options, run: Run) -> int | None:
    """The rows that a batch of the user's own run has on one device."""
    size = run.batch_size or (options.base_batch_size or 0) // (run.devices * run.accumulation)
    return (min(size, math.ceil(run.rows / run.devices)) if run.rows else size) or None


def bearable(options: Options, run: Run) -> Ceiling:
    """The largest size that costs this run no accuracy. It is never below the user's own."""
    ceilings = [_by_training(run), *_by_rate(options, run), *(_by_average(average, run) for average in run.averages)]
    if run.step.obstacle:
        ceilings.insert(0, Ceiling(0, run.step.obstacle))
    if rows := run.counted_rows:
        steps = options.min_steps_per_epoch
        ceilings.append(_per_device(rows / steps, run, f"an epoch keeps {steps} updates (min_steps_per_epoch)"))
    lowest = min(ceilings, key=lambda ceiling: ceiling.size)
    floor = user_size(options, run) or GROWTH_STEP
    return Ceiling(max(floor, lowest.size - lowest.size % GROWTH_STEP), lowest.reason)


def _per_device(effective_batch: float, run: Run, reason: str) -> Ceiling:
    return Ceiling(int(effective_batch / (run.devices * run.accumulation)), reason)


def _length(run: Run) -> Length:
    length = run.length or _NO_EPOCHS_GIVEN
    return Length(_MOST_EPOCHS, "later epochs are not counted") if length.epochs > _MOST_EPOCHS else length


def _samples(run: Run) -> float:
    """The samples that the run is sure to train on."""
    return (run.counted_rows or 0) * _length(run).epochs


def _by_training(run: Run) -> Ceiling:
    length, samples = _length(run), _samples(run)
    if not samples:
        return Ceiling(0, "the length of the data is not known" if length.epochs else length.doubt)
    reason = f"a larger one would leave too few updates in {samples:,.0f} samples"
    if length.doubt:
        reason += f" ({counted(length.epochs, 'epoch')}, since {length.doubt})"
    elif not run.rows:
        reason += " (the length of the data is not known, and these were counted)"
    return _per_device(math.sqrt(samples) / _DIVISOR, run, reason)


def _by_rate(options: Options, run: Run) -> list[Ceiling]:
    base = options.base_batch_size or run.effective_batch_size
    if base is None:
        return []
    rule = RateRule(base, options.lr_scaling, run.optimizer)
    if rule.obstacle:
        return [_per_device(base, run, f"the learning rate cannot follow ({rule.obstacle})")]
    if options.max_lr_factor is None:
        return []
    # The user's own rule is asked only about batches that the run could have.
    candidates = range(base + 1, min(run.counted_rows or base, LARGEST_BATCH) + 1)
    followed = bisect.bisect_right(candidates, options.max_lr_factor, key=rule.factor)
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


def cautions(options: Options, run: Run, sizes: Sizes) -> list[str]:
    """The warnings for a size that was chosen without regard to quality."""
    if not _samples(run):
        return []
    return _too_large(options, run, sizes) + _unsettled_averages(options, run, sizes)


def _too_large(options: Options, run: Run, sizes: Sizes) -> list[str]:
    advised = bearable(options, run)
    if sizes.effective_batch_size <= advised.size * run.accumulation * run.devices:
        return []
    asked, unit = f"batch size {sizes.batch_size:,}", 1
    if sizes.accumulation_steps != run.accumulation:
        asked, unit = f"an effective batch of {sizes.effective_batch_size:,}", run.accumulation * run.devices
    updates = run.updates_per_epoch(sizes) or 0
    if run.length is None:
        ceilings = [bearable(options, dataclasses.replace(run, length=Length(epochs))) for epochs in _EXAMPLE_EPOCHS]
        if ceilings[0].size == ceilings[-1].size:
            return [
                f"{asked} can cost accuracy; batchfit advises {advised.size * unit:,}, because {ceilings[-1].reason}"
            ]
        advice = [
            f"{ceiling.size * unit:,} for {epochs}" for ceiling, epochs in zip(ceilings, _EXAMPLE_EPOCHS, strict=True)
        ]
        left = f" (this leaves {counted(updates, 'update')} per epoch)" if updates else ""
        return [
            f"{asked} is more than a short run can bear, and can cost accuracy{left}; batchfit advises "
            f"{advice[0]} epoch, {advice[1]} and {advice[2]}"
        ]
    loss, length = "can cost accuracy", _length(run)
    if updates and run.batch_size and not length.doubt:
        before = run.updates_per_epoch(run.sizes_at(run.batch_size, run.accumulation)) or 0
        loss += f" (its updates fall from {before * length.epochs:,.0f} to {updates * length.epochs:,.0f})"
    return [
        f"{asked} is more than this run can bear, and {loss}; batchfit advises {advised.size * unit:,} "
        f'(objective="quality"), because {advised.reason}'
    ]


def _unsettled_averages(options: Options, run: Run, sizes: Sizes) -> list[str]:
    """One line for each kind of average, since a model may have a hundred BatchNorm layers."""
    written_size, notes = user_size(options, run), dict[tuple[str, float], str]()
    if not written_size:
        return []
    for average in run.averages:
        rows = sizes.batch_size * (1 if average.follows_batches else sizes.accumulation_steps)
        growth = rows / (written_size if average.follows_batches else written_size * run.accumulation)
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
