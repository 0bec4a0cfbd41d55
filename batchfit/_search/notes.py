"""What the user should be told of a search's answer."""

import dataclasses

from batchfit._core.errors import warn
from batchfit._core.options import Options
from batchfit._core.units import format_bytes
from batchfit._data.batches import LARGEST_BATCH
from batchfit._plan import quality
from batchfit._plan.history import Request
from batchfit._plan.run import Sizes
from batchfit._plan.space import Space, divisors, training_space
from batchfit._search.bracket import Found
from batchfit._trial.forecast import Forecast
from batchfit._trial.reading import DEVICE, HOST, TENSOR
from batchfit._trial.runner import Runner

#: A search that ended further than this from every forecast was stopped by an error that none foresaw.
_NEAR_THE_BOUND = 2


def on_answer(runner: Runner, found: Found, sizes: Sizes, space: Space, request: Request) -> list[str]:
    run, options, notes = runner.workload.run, request.search_options, []
    if request.kept and not request.history.restores_rate:
        notes.append("this continues an earlier fit, and keeps its effective batch")
    if found.limited_by == "own_batches":
        notes.append(f"your own batches are kept, and were tried as they are: {run.data.fixed}")
    elif found.limited_by == "quality":
        stops = (
            f"your size of {found.size:,} stays"
            if found.size == space.user_size
            else f"the size stops at {found.size:,}"
        )
        notes.append(f"{stops} because {quality.bearable(options, run).reason}")
        notes += _what_memory_allows(found, runner, options)
    elif options.training and not (options.guards_quality or request.kept):
        notes += quality.cautions(options, run, sizes)
    if found.limited_by == "min_steps_per_epoch" and run.data.rows_at_least:
        notes.append(
            f"the data's length is not known, and {run.data.rows_at_least:,} rows were counted; "
            "to allow a larger batch, give it a length or pass min_steps_per_epoch=1"
        )
    warnings = _odd_trials(runner, found)
    if (
        space.divides
        and sizes.accumulation_steps > 1
        and found.size != space.user_size
        and not runner.workload.has_executor
    ):
        if runner.workload.anatomy().has_batch_norm:
            notes.append(f"BatchNorm sees {found.size:,} rows at a time, not the whole effective batch")
        is_capped = found.limited_by == space.capped_by
        usable = space.maximum if is_capped else min(space.maximum, int(found.limit * (1 - options.margin)))
        if 2 * found.size < usable and found.limited_by != "throughput" and not request.history.restores_rate:
            warnings = _divides_badly(sizes, run.devices, usable) + warnings
    for warning in warnings:
        warn(warning)
    return notes + warnings


def bound_beside_the_device(runner: Runner, found: Found) -> list[str]:
    """What stopped the search, if a larger card here would not have helped."""
    forecast, device = Forecast(runner.training, found.max_fit), runner.device
    if found.limited_by == "memory" and found.by_rank is not None:
        return [f"rank {found.by_rank} has the least room, and sets this size"]
    if found.limited_by != "memory" or device.on_host or forecast.limit > _NEAR_THE_BOUND * found.limit:
        return []
    if device.largest_tensor and forecast.limits.get(TENSOR) == forecast.limit:
        largest = format_bytes(device.largest_tensor)
        return [f"one tensor would pass {largest}, which can abort a process on {device.name}"]
    if forecast.limits.get(HOST) != forecast.limit or forecast.limits.get(DEVICE) == forecast.limit:
        return []
    host = {trial.batch_size: trial for trial in runner.training if trial.fits}[found.max_fit].readings[HOST]
    return [
        f"the host's memory sets this size, not that of {device.name}: a batch of {found.max_fit:,} takes "
        f"{format_bytes(host.peak)} of the {format_bytes(host.budget)} of RAM that it may use"
    ]


def _what_memory_allows(found: Found, runner: Runner, options: Options) -> list[str]:
    """Empty where objective="memory" would give no more."""
    run, forecast = runner.workload.run, Forecast(runner.training, found.max_fit)
    # Where no growth was seen, the forecast can only say how far one could go if all of the step's memory grew.
    is_located = forecast.evidence > 1 and forecast.limit < LARGEST_BATCH
    room = (forecast.limit if is_located else found.max_fit * forecast.headroom) * (1 - options.margin)
    room = min(room, forecast.roomy)
    largest = training_space(dataclasses.replace(options, objective="memory"), run)
    if min(room, largest.maximum) < found.size + 1:
        return []
    allowed = f"{'about' if is_located else 'at least'} {float(f'{room:.2g}'):,.0f} (an estimate)"
    bound = {"dataset": "the data set", "min_steps_per_epoch": f"{options.min_steps_per_epoch} updates an epoch"}
    taken = "would use that"
    if largest.capped_by and (largest.maximum < room or not is_located):
        taken = f"would go up to {largest.maximum:,} ({bound.get(largest.capped_by, largest.capped_by)})"
    return [f'memory would allow {allowed}; objective="memory" {taken}']


def _odd_trials(runner: Runner, found: Found) -> list[str]:
    passed, notes = [trial for trial in runner.training if trial.fits], []
    once = max(trial.batch_size for trial in passed)
    if once > 2 * found.max_fit and any(trial.batch_size < once and not trial.fits for trial in runner.training):
        notes.append(
            f"batch size {once:,} ran at first, and later much smaller ones failed: another process took memory, "
            "or the step keeps some; batchfit.explain() finds leaks"
        )
    readings = {trial.batch_size: trial.readings[DEVICE] for trial in passed if DEVICE in trial.readings}
    busy = [
        reading.peak_by_op for reading in readings.values() if reading.peak_by_op and reading.peak > reading.resident
    ]
    if len(busy) >= 3 and busy[-1] == busy[-2] != busy[0] and found.limited_by == "max_batch_size":
        notes.append(
            f"memory stopped growing at {format_bytes(max(busy[-1].values()))} before the size did: if the step "
            "slices a data set, its batches were short, and max_batch_size must not pass len(data)"
        )
    return notes


def _divides_badly(sizes: Sizes, devices: int, usable: int) -> list[str]:
    def divides_well(count: int) -> bool:
        return any(0.75 * usable <= size <= usable for size in divisors(count))

    per_device = sizes.effective_batch_size // devices
    if divides_well(per_device):  # something else has made the size small, such as multiple_of
        return []
    below = next(filter(divides_well, range(per_device, 0, -1)))
    above = next(filter(divides_well, range(per_device, per_device + usable + 1)))
    return [
        f"an effective batch of {sizes.effective_batch_size:,} divides badly: it runs as {sizes.accumulation_steps:,} "
        f"steps of {sizes.batch_size:,} where {usable:,} could be used; "
        f"effective_batch_size={below * devices} or {above * devices} would be faster"
    ]
