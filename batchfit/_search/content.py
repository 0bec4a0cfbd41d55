"""Sizes for batches that are heavier than others of their shape, as mining, routing and masks make them."""

import dataclasses
import math
import statistics
from collections.abc import Sequence

from batchfit._core.options import Options
from batchfit._data.rows import DRAWS
from batchfit._plan.space import Space
from batchfit._search.bracket import Found, search, surveying
from batchfit._trial.forecast import Forecast
from batchfit._trial.reading import DEVICE, Reading
from batchfit._trial.runner import Runner

#: Where memory would allow this many times the answer, no batch is heavy enough to matter.
_ROOM_TO_SPARE = 4
#: Readings that differ by less are alike. Whole peaks vary more from step to step than those by op.
_ALIKE_BY_OP, _ALIKE = 1.02, 1.1
_HEAVY_DRAWS, _TELLING_ROWS = 3, 8
#: So many batches that are alike will do for a run that can outlive a rare heavy one.
_FEW_DRAWS = 3
_NOTE = "batches of one shape differ in the memory that they take, so the size is for the heavier ones"


def for_heavier_batches(runner: Runner, space: Space, found: Found, options: Options) -> Found | None:
    """Other batches are compared at a small size. None if the heavier ones fit at no size."""
    if not (runner.workload.run.data.trial_rows.has_other_batches and runner.device.sees_content):
        return found
    if found.limited_by != "memory" and Forecast(runner.training, found.max_fit).limit > _ROOM_TO_SPARE * found.size:
        return found
    if not (draws := _heavier_draws(runner, found)):
        return found
    again = _search_on(draws, runner, space, found, options)
    # The heaviest few rows need not be the start of the heaviest batch.
    if again and (draws := _heavier_still(runner, again.size)):
        again = _search_on(draws, runner, space, again, options)
    return again and dataclasses.replace(again, notes=(*found.notes, _NOTE))


def _search_on(draws: tuple[int, ...], runner: Runner, space: Space, found: Found, options: Options) -> Found | None:
    runner.draws = draws
    runner.set_trials_aside()
    lower = dataclasses.replace(space, maximum=found.size, capped_by=found.limited_by)
    return search(surveying(runner.train, options), lower, options)


def _heavier_still(runner: Runner, size: int) -> tuple[int, ...]:
    """The heaviest draws at `size`, if those that the search ran are not among them."""
    growth = {}
    for draw in range(DRAWS):
        trial = runner.look_at(size, draw)
        reading = trial.readings.get(DEVICE)
        growth[draw] = (reading.peak - reading.resident if reading else 0) if trial.fits else math.inf
    if max(growth.values()) <= _ALIKE_BY_OP * max(growth[draw] for draw in runner.draws):
        return ()
    return tuple(sorted(growth, key=growth.__getitem__)[-_HEAVY_DRAWS:])


def _weight(reading: Reading) -> float:
    """The mean peak of all ops, since at a small size the highest is often the optimizer's."""
    return statistics.fmean(reading.peak_by_op.values() or [reading.peak]) - reading.resident


def _are_alike(readings: Sequence[Reading]) -> bool:
    weights, alike = list(map(_weight, readings)), _ALIKE_BY_OP if readings[-1].peak_by_op else _ALIKE
    return max(weights) - min(weights) <= (alike - 1) * abs(max(weights))


def _heavier_draws(runner: Runner, found: Found) -> tuple[int, ...]:
    tried = sorted({trial.batch_size for trial in runner.training if trial.fits and trial.batch_size <= found.size})
    # Enough rows for content to matter, but all draws together no more than about one batch of the answer.
    size = next((size for size in tried if size >= min(_TELLING_ROWS, found.size // DRAWS)), found.size)
    if not any(DEVICE in trial.readings for trial in runner.training):
        return ()
    readings = []
    for draw in (0, *range(DRAWS)):  # the first may still free what another size left
        reading = runner.look_at(size, draw).readings.get(DEVICE)
        if reading is None:
            return (draw, 0)  # it ran out of memory, where the usual batch did not
        if reading.noise > (reading.peak - reading.resident) * (_ALIKE - 1):
            return ()
        readings.append(reading)
        if runner.workload.outlives_errors and len(readings) == 1 + _FEW_DRAWS and _are_alike(readings[1:]):
            return ()
    if _are_alike(readings[1:]):
        return ()
    weights = list(map(_weight, readings[1:]))
    # A batch that leaves some ops with nothing to do can have the higher mean, so both ends are taken.
    by_weight = sorted(range(DRAWS), key=weights.__getitem__)
    return (by_weight[0], *by_weight[1 - _HEAVY_DRAWS :])
