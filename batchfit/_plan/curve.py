"""The learning rate over a run, as it was seen by running the user's schedule ahead of time."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from batchfit._plan.pace import Pace
from batchfit._plan.plan import Plan

#: How far the live rate may be from the one that was promised.
TOLERANCE = 0.05
#: A schedule is taken to follow the run by itself only if it is well within that.
_CLOSE = 0.02
_COMPARED_UPDATES = 1000


def _spread_over(last: int, count: int) -> list[int]:
    """Steps from 0 to `last`, denser at the start, where warm-ups are."""
    steps = np.concatenate([np.linspace(0, last, count), np.geomspace(1, last + 1, count) - 1])
    return sorted({round(step) for step in steps.tolist()})


def highest(rate_at: Callable[[int], float], last: int) -> float:
    """The peak of a schedule over steps 0 to `last`, from about a hundred of them."""
    rates: dict[int, float] = {}
    steps = _spread_over(last, 32)
    while unseen := [step for step in steps if step not in rates]:
        rates |= {step: float(np.nan_to_num(rate_at(step), posinf=0)) for step in unseen}
        best, seen = max(rates, key=rates.__getitem__), sorted(rates)
        around = seen[max(0, seen.index(best) - 1) : seen.index(best) + 2]
        steps = [(best + neighbour) // 2 for neighbour in around]
    return max(rates.values())


def runs_down_at(rate_at: Callable[[int], float], last: int) -> bool:
    """Whether a schedule falls to nothing just at step `last`."""
    return abs(rate_at(last)) <= 0.01 * highest(rate_at, last) < 0.2 * rate_at(last * 3 // 4)


@dataclass(frozen=True)
class RateCurve:
    #: The rate of each parameter group. An entry holds for `stride` updates.
    rates: Sequence[Sequence[float]]
    stride: int
    #: False when the run goes on past what was seen.
    is_whole: bool

    def at(self, update: float) -> Sequence[float]:
        return self.rates[min(int(update // self.stride), len(self.rates) - 1)]

    def reaches(self, update: float) -> bool:
        return update < len(self.rates) * self.stride

    @property
    def peak(self) -> float:
        return max(rates[0] for rates in self.rates)

    @property
    def _is_still_rising(self) -> bool:
        return not self.is_whole and self.rates[-1][0] == self.peak > self.rates[0][0]

    def scaled_peak(self, factor: float, declared: float) -> float:
        """`declared` is the scaled rate that the optimizer names, for where the curve stops short of it."""
        return max(declared, self.peak * factor) if self._is_still_rising else self.peak * factor

    def warmed_up_peak(self, plan: Plan, pace: Pace, declared: float) -> float:
        shows_the_ramp = self.is_whole or self.reaches(plan.warm_up.updates / pace.stretch)
        if self._is_still_rising or not (pace.steps and shows_the_ramp):
            return self.scaled_peak(plan.lr_factor, declared)
        last = int(min(pace.steps, len(self.rates) * self.stride * pace.stretch)) - 1
        return highest(
            lambda update: self.at(update / pace.stretch)[0] * plan.lr_factor * plan.warm_up.share(update), last
        )

    def allows(self, rates: Sequence[float], update: int, speed: float, tolerance: float = TOLERANCE) -> bool:
        """Whether `rates` suit an update of a run that goes `speed` times as fast, give or take one update."""
        reach = max(1.0, speed)
        first = int(max(0, update * speed - reach) // self.stride)
        last = math.ceil(update * speed + reach) // self.stride
        nearby = self.rates[first : last + 1] or self.rates[-1:]
        return all(
            min(near) * (1 - tolerance) - 1e-12 <= rate <= max(near) * (1 + tolerance) + 1e-12
            for rate, near in zip(rates, zip(*nearby, strict=True), strict=False)
        )

    def is_followed_by(self, other: RateCurve, updates: float, speed: float, factor: float) -> bool:
        """Whether `other`, over its run of `updates`, is this curve times `factor` at each share of the run."""
        if not (self.is_whole and other.is_whole):
            return False
        last = int(min(updates, len(other.rates) * other.stride)) - 1
        return all(
            self.allows([rate / factor for rate in other.at(update)], update, speed, _CLOSE)
            for update in _spread_over(last, _COMPARED_UPDATES)
        )
