"""Turns what a search found into a result: the rate, and what the user should be told."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

from batchfit._core.attempt import DEVICE, HOST, TENSOR, Attempt
from batchfit._core.errors import warn
from batchfit._core.options import Options
from batchfit._core.result import Result, Trial
from batchfit._core.units import format_bytes
from batchfit._plan import quality
from batchfit._plan.rates import rate_change
from batchfit._plan.space import Space, divisors, training_space
from batchfit._search.bracket import Found
from batchfit._trial import meter
from batchfit._trial.forecast import LARGEST_BATCH, Forecast
from batchfit._trial.runner import Trials

#: A search that ended further than this from every forecast was stopped by an error that none foresaw.
_NEAR_THE_BOUND = 2


@dataclasses.dataclass(frozen=True)
class Sizes:
    found: Found
    val_size: int | None
    speeds: dict[int, float]


def _public(attempts: Sequence[Attempt]) -> tuple[Trial, ...]:
    return tuple(
        Trial(each.size, each.fits, each.peak_bytes, each.seconds, each.steps, each.outcome.value) for each in attempts
    )


def summarise(trials: Trials, sizes: Sizes, space: Space, options: Options, continues: bool) -> Result:
    run, found = trials.workload.run, sizes.found
    accumulation = space.divides // found.size if space.divides else run.accumulation
    effective = found.size * run.devices * accumulation
    base = options.base_batch_size or (
        effective if options.effective_batch_size == "keep" else run.effective_batch_size
    )
    change = rate_change(base, effective, options.lr_scaling, run.optimizer, options.max_lr_factor)
    factor = change.factor if options.training else 1.0
    rate = run.optimizer.rate if run.optimizer and options.training else None
    batches = run.batches_per_epoch(found.size)
    answer = next(each for each in reversed(trials.training) if each.size == found.size)
    result = Result(
        batch_size=found.size,
        global_batch_size=found.size * run.devices,
        max_fit=found.max_fit,
        limited_by=found.limited_by,
        val_batch_size=sizes.val_size,
        accumulation_steps=accumulation,
        effective_batch_size=effective,
        steps_per_epoch=batches and math.ceil(batches / accumulation),
        lr_factor=factor,
        learning_rate=None if rate is None else rate * factor,
        trials=_public(trials.training),
        val_trials=_public(trials.validation),
        base_batch_size=base,
        lr_reason=change.reason if options.training else "",
        lr_rule_is_open=options.training and options.lr_scaling == "auto" and rate is None,
        max_lr_factor=options.max_lr_factor,
        device=trials.device.name,
        budget_bytes=meter.budget_of(dict(answer.readings), trials.device),
        throughput=tuple(sorted(sizes.speeds.items())),
        notes=tuple(dict.fromkeys(run.notes)),
    )
    if result.limited_by == "memory" and (other_bound := _bound_beside_the_device(result, trials)):
        result = dataclasses.replace(result, budget_bytes=None).with_notes(other_bound)
    if result.limited_by == "quality":
        result = result.with_notes(_what_memory_allows(result, trials, options))
    elif options.training and not (options.guards_quality or continues):
        result = result.with_notes(*quality.cautions(options, run, found.size, accumulation))
    return result.with_notes(*_cautions(result, trials, space, options))


def _bound_beside_the_device(result: Result, trials: Trials) -> str | None:
    """What stopped the search, if a larger card would not have helped."""
    forecast, device = Forecast(trials.training, result.max_fit), trials.device
    if device.on_host or forecast.limit > _NEAR_THE_BOUND * result.max_fit:
        return None
    if device.largest_tensor and forecast.limits.get(TENSOR) == forecast.limit:
        largest = format_bytes(device.largest_tensor)
        return f"one tensor would pass {largest}, which can abort a process on {device.name}"
    if forecast.limits.get(HOST) != forecast.limit or forecast.limits.get(DEVICE) == forecast.limit:
        return None
    host = next(each.readings[HOST] for each in reversed(trials.training) if each.size == result.max_fit and each.fits)
    return (
        f"the host's memory sets this size, not that of {device.name}: a batch of {result.max_fit:,} takes "
        f"{format_bytes(host.peak)} of the {format_bytes(host.budget or 0)} of RAM that it may use"
    )


def _what_memory_allows(result: Result, trials: Trials, options: Options) -> str:
    run, forecast = trials.workload.run, Forecast(trials.training, result.max_fit)
    # Where no growth was seen, the forecast can only say how far one could go if all of the step's memory grew.
    is_located = forecast.evidence > 1 and forecast.limit < LARGEST_BATCH
    room = (forecast.limit if is_located else result.max_fit * forecast.headroom) * (1 - options.margin)
    room = min(room, forecast.roomy)
    allowed = f"at least {result.max_fit:,}"
    if room > result.max_fit:
        allowed = f"{'about' if is_located else 'at least'} {float(f'{room:.2g}'):,.0f} (an estimate)"
    largest = training_space(dataclasses.replace(options, objective="memory"), run)
    bound = {"dataset": "the data set", "min_steps_per_epoch": f"{options.min_steps_per_epoch} updates an epoch"}
    taken = ""
    if largest.capped_by and (largest.maximum < room or not is_located):
        taken = f", up to {largest.maximum:,} ({bound.get(largest.capped_by, largest.capped_by)})"
    return (
        f"memory would allow {allowed}; the size stops at {result.batch_size:,} because "
        f'{quality.bearable(options, run).reason}; objective="memory" takes it all{taken}'
    )


def _cautions(result: Result, trials: Trials, space: Space, options: Options) -> list[str]:
    notes = []
    if result.limited_by == "min_steps_per_epoch" and (counted := trials.workload.run.rows_at_least):
        notes.append(
            f"the data's length is not known, and {counted:,} rows were counted; "
            "to allow a larger batch, give it a length or pass min_steps_per_epoch=1"
        )
    if space.divides and result.accumulation_steps > 1 and result.batch_size != space.own_size:
        notes.append(f"BatchNorm and pairwise losses still see batches of {result.batch_size:,}")
        capped = result.limited_by == space.capped_by
        usable = space.maximum if capped else min(space.maximum, int(result.max_fit * (1 - options.margin)))
        if 2 * result.batch_size < usable and result.limited_by != "throughput":
            notes.append(_divides_badly(result, space.divides, usable))
            warn(notes[-1])
    if (once := max(each.size for each in trials.training if each.fits)) > 2 * result.max_fit:
        notes.append(
            f"batch size {once:,} ran at first, and later much smaller ones failed: another process took memory, "
            "or the step keeps some; batchfit.explain() finds leaks"
        )
        warn(notes[-1])
    peaks = {each.size: each.readings[DEVICE] for each in trials.training if each.fits and DEVICE in each.readings}
    busy = [reading.moments for reading in peaks.values() if reading.moments and reading.peak > reading.resident]
    if len(busy) >= 3 and busy[-1] == busy[-2] != busy[0] and result.limited_by == "max_batch_size":
        notes.append(
            f"memory stopped growing at {format_bytes(max(busy[-1].values()))} before the size did: if the step "
            "slices a data set, its batches were short, and max_batch_size must not pass len(data)"
        )
        warn(notes[-1])
    return notes


def _divides_badly(result: Result, per_device: int, usable: int) -> str:
    devices = result.global_batch_size // result.batch_size

    def divides_well(count: int) -> bool:
        return any(0.75 * usable <= size <= usable for size in divisors(count))

    below = next(filter(divides_well, range(per_device, 0, -1)))
    above = next(filter(divides_well, range(per_device, per_device + usable + 1)))
    return (
        f"an effective batch of {result.effective_batch_size:,} divides badly: it runs as {result.accumulation_steps} "
        f"steps of {result.batch_size:,} where {usable:,} could be used; "
        f"effective_batch_size={below * devices} or {above * devices} would be faster"
    )
