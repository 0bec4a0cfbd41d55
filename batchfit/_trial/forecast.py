"""Predicts peak memory at sizes that have not run.

Memory in use during each op is a line or a parabola in the batch size, and the step's peak is the highest of them.
Which op is highest changes with the size, so each gets its own fit. What the ops do not explain (all of the peak,
where a framework shows none) gets one more.
"""

import bisect
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from batchfit._data.batches import LARGEST_BATCH
from batchfit._trial.reading import DEVICE, TENSOR, MeasuredTrial, Reading

#: A parabola needs three points.
SURVEY_SIZES = 3
#: Allocators round each block up; a bend smaller than this share of the growth is taken for that. Tuned on a CPU.
_ROUNDING = 0.0005
_WELL_APART = 1.2
#: The share of a card that torch's cache can scatter in gaps over a run. It comes from a model of the allocator.
_SCATTERED = 0.07


def _spread(sizes: Sequence[int]) -> list[int]:
    """The largest size and up to two more, well apart so that noise does not become a slope."""
    chosen = [max(sizes)]
    while len(chosen) < 3 and (smaller := [size for size in sizes if size < chosen[0]]):
        apart = [size for size in smaller if _WELL_APART * size <= chosen[0]]
        chosen.insert(0, max(apart) if apart else min(smaller))
    return chosen


class _Polynomials:
    """Many curves at once, each through its values at up to three sizes. None bends downwards."""

    def __init__(self, sizes: Sequence[int], values: Any, noise: Sequence[int] = (0,), may_bend: bool = True) -> None:
        values = np.asarray(values, dtype=float)
        self._sizes, self._last = sizes, values[-1]
        self._slope = self._bend = np.zeros_like(self._last)
        if len(sizes) >= 2:
            rise, run = values[-1] - values[-2], sizes[-1] - sizes[-2]
            self._slope = np.where(abs(rise) > noise[-1], rise / run, 0)
        if len(sizes) == 3 and may_bend:
            gain = self._slope - np.maximum(0, values[1] - values[0]) / (sizes[1] - sizes[0])
            # Noise between the two small sizes is magnified on the way to the large one.
            doubt = noise[-1] + noise[:2][-1] * run / (sizes[1] - sizes[0]) + _ROUNDING * abs(rise)
            self._bend = np.where(gain * run > doubt, gain / (sizes[2] - sizes[0]), 0)

    def at(self, size: int) -> Any:
        past = size - self._sizes[-1]
        return self._last + past * (self._slope + self._bend * (size - self._sizes[-2:][0]))

    def highest(self, size: int) -> float:
        return float(np.max(self.at(size)))


def _fit_by_op(readings: Mapping[int, Reading], may_bend: bool) -> _Polynomials | None:
    detailed = [size for size, reading in readings.items() if reading.peak_by_op]
    if not detailed:
        return None
    sizes = _spread(detailed)
    by_size = [readings[size].peak_by_op for size in sizes]
    shared = [key for key in by_size[-1] if all(key in peaks for peaks in by_size)]
    # A loop over the rows gives each size its own operations, which cannot be matched up.
    if len(shared) < 0.8 * max(map(len, by_size)):
        return None
    return _Polynomials(sizes, [[peaks[key] for key in shared] for peaks in by_size], may_bend=may_bend)


class Curve:
    """Peak bytes in one pool against the batch size. `readings` is in the order of the trials."""

    def __init__(self, readings: Mapping[int, Reading], may_bend: bool = True) -> None:
        self.sizes = sorted(readings)
        self.latest = list(readings.values())[-1]
        self._readings = readings
        #: What a step hands on to the next, such as the logits that a loop keeps.
        self.carried = max(reading.resident for reading in readings.values()) - readings[self.sizes[0]].resident
        self._by_op = _fit_by_op(readings, may_bend)
        # Past the first size that is over the budget, readings say less about the boundary than nearer ones do.
        first_over = min((size for size in self.sizes if readings[size].over_budget), default=LARGEST_BATCH)
        sizes = _spread(
            [size for size in self.sizes if size <= first_over] if first_over > self.sizes[0] else self.sizes
        )
        rest = [[readings[size].peak - self._explained(size)] for size in sizes]
        self._rest = _Polynomials(sizes, rest, [readings[size].noise for size in sizes], may_bend)

    @property
    def has_peaks_by_op(self) -> bool:
        return self._by_op is not None

    def _explained(self, size: int) -> float:
        return self._by_op.highest(size) if self._by_op else 0.0

    def peak(self, size: int) -> int:
        return round(self._explained(size) + self._rest.highest(size))

    def due_to_batch(self, size: int) -> int:
        """The most memory, at any moment, that would not be there without the rows."""
        if self._by_op:
            return round(np.max(self._by_op.at(size) - self._by_op.at(0)))
        return max(0, self.peak(size) - max(self.peak(0), self.latest.resident))

    def largest_within(self, budget: float, start: int = 0) -> int:
        """The largest size from `start` up whose peak is predicted to stay within `budget`."""
        sizes = range(start + 1, LARGEST_BATCH + 1)
        return start + bisect.bisect_right(sizes, budget, key=self.peak)

    @property
    def aim(self) -> float:
        budget, *earlier = (reading.budget or 0 for reading in reversed(list(self._readings.values())))
        # Kernels that are made for each new shape take from the budget for good, and the next size will too.
        shrinking = min(earlier[0] - budget, budget / 5) if earlier and self.latest.slack else 0
        return budget - max(budget * self.latest.slack, shrinking)

    def headroom(self, size: int) -> float:
        """How many times the step's own memory at `size` fits beside what was there before it."""
        reading = self._readings[size]
        by_step = reading.peak - reading.resident
        if self._by_op and len(self.sizes) > 1:  # what is known not to grow is left out
            by_step = min(by_step, self.due_to_batch(size) + max(0, round(reading.peak - self._explained(size))))
        return (self.aim - reading.resident) / max(1, by_step, reading.noise)

    def reach(self, size: int) -> float:
        """How far one can go from `size` even if all that is unexplained there grows with the batch."""
        first, reading = self._readings[self.sizes[0]], self._readings[size]
        ops_grow = self._by_op is not None and self.due_to_batch(size) > 0
        if not ops_grow and reading.peak - first.peak <= reading.noise:
            # Nothing has been seen to grow yet, so it may turn out to be a parabola.
            return size * math.sqrt(max(1.0, self.headroom(size)))
        explained = max(self._explained(size), reading.resident)
        return size * (self.aim - reading.resident) / max(1, reading.peak - explained)

    def largest_despite_noise(self, size: int) -> int:
        """The largest size within the budget even if the noise at `size` hides something that grows."""

        def worst_peak(larger: int) -> int:
            return self.peak(larger) + self.latest.noise * (larger - size) // size

        return size + bisect.bisect_right(range(size + 1, LARGEST_BATCH + 1), self.latest.budget or 0, key=worst_peak)


def curve_of(trials: Sequence[MeasuredTrial], pool: str, may_bend: bool = True) -> Curve | None:
    readings: dict[int, Reading] = {}
    for trial in trials:
        if pool in trial.readings:
            readings.pop(trial.batch_size, None)
            readings[trial.batch_size] = trial.readings[pool]
    return Curve(readings, may_bend) if readings else None


class Forecast:
    """What the pools that have a budget allow, from `low`, the largest size that fits."""

    def __init__(self, trials: Sequence[MeasuredTrial], low: int) -> None:
        pools = {pool for trial in trials for pool, reading in trial.readings.items() if reading.budget}
        by_pool = {pool: curve for pool in sorted(pools) if (curve := curve_of(trials, pool))}
        curves = [curve for curve in by_pool.values() if low in curve.sizes]
        #: How many sizes the forecast rests on.
        self.evidence = min((len(curve.sizes) for curve in curves), default=0)
        self.has_peaks_by_op = all(curve.has_peaks_by_op for curve in curves)
        self.headroom = min((curve.headroom(low) for curve in curves), default=0.0)
        self.reach = min((curve.reach(low) for curve in curves), default=0.0)
        #: How far one leap may go in the pools where an overshoot raises nothing.
        self.longest_leap = min(
            (curve.largest_despite_noise(low) for curve in curves if curve.latest.fatal), default=LARGEST_BATCH
        )
        #: The largest size that those pools hold even if all of the step's memory grows with its square.
        self.safe_as_a_parabola = min(
            (low * math.sqrt(max(1.0, curve.headroom(low))) for curve in curves if curve.latest.fatal),
            default=LARGEST_BATCH,
        )
        #: The largest size that each pool is predicted to hold. A fatal one counts even if it was last read earlier.
        self.limits = {
            pool: curve.largest_within(curve.aim, low)
            for pool, curve in by_pool.items()
            if low in curve.sizes or curve.latest.fatal
        }
        limits = [(limit, by_pool[pool].latest) for pool, limit in self.limits.items()]
        #: The largest size predicted to fit, and the largest that is safe to try.
        self.limit = min(self.limits.values(), default=LARGEST_BATCH)
        self.safe = min((limit for limit, reading in limits if reading.fatal), default=LARGEST_BATCH)
        #: The size that would fill a budget to its last byte. Unlike `limit`, it may be below `low`.
        self.brim = min((curve.largest_within(curve.latest.budget or 0) for curve in curves), default=LARGEST_BATCH)
        self.blur = max((reading.blur for limit, reading in limits if limit == self.limit), default=0.0)
        #: The largest size that leaves a caching allocator room to pack its blocks badly.
        self.roomy = _largest_with_room(by_pool.get(DEVICE), curve_of(trials, TENSOR))


def _largest_with_room(device: Curve | None, largest_tensor: Curve | None) -> int:
    """A small tensor that lives on in a large cached segment costs the run that whole segment.

    An output that outlives its step can cost one more. Which segments are hit depends on the user's loop and changes
    for many steps, so no trial can show it.
    """
    if (
        not (device and largest_tensor and largest_tensor.latest.peak_by_op)
        or device.latest.fatal
        or len(largest_tensor.sizes) < 2
    ):
        return LARGEST_BATCH

    def needs(size: int) -> int:
        segment = largest_tensor.peak(size)
        return device.peak(size) + segment + min(segment, device.carried)

    # Where the model alone leaves no such room, fewer rows help only as far as they set the peak.
    allowed = max((1 - _SCATTERED) * (device.latest.budget or 0), needs(1))
    roomy = bisect.bisect_right(range(1, LARGEST_BATCH + 1), allowed, key=needs)
    return max(roomy, device.largest_within(device.aim) // 2)
