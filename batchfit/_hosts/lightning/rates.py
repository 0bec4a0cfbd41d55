"""Makes a fit's live rate the user's own curve times the factor, at each share of the run.

The schedulers are first built for the user's own size, and run ahead to see their curve. If those built for the new
size give the same curve, they are used, and the run is the one that the user would have typed. If not, the fit gets
the user's own, on their own clock.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

from batchfit._backends.torch import optimizers
from batchfit._core.options import Options
from batchfit._core.result import Result
from batchfit._hosts.lightning import length
from batchfit._hosts.lightning.checkpoints import CheckpointRecord
from batchfit._hosts.lightning.live_rate import LiveRate
from batchfit._hosts.lightning.schedules import declared_rates
from batchfit._hosts.lightning.workload import LightningWorkload
from batchfit._plan.curve import RateCurve, highest
from batchfit._plan.pace import Pace
from batchfit._plan.rates import WarmUp
from batchfit._plan.record import Record


class Rates:
    def __init__(self, trainer: Any, workload: LightningWorkload, options: Options, resumed: Record | None) -> None:
        self._options, self._resumed = options, resumed
        self._schedules, self._train, self._length = workload.schedules, workload.train, workload.run.length
        stored = resumed.schedule_sizes(workload.run.devices) if isinstance(resumed, CheckpointRecord) else None
        self._own, self._resumes_own_clock = stored or workload.own, stored is not None
        self._at_search = self._schedules.rehearse(trainer, self._own)

    def _pace(self, trainer: Any, result: Result) -> Pace:
        return length.pace_of(trainer, self._train, self._own, Record.of(result, 0))

    def foreseen(self, trainer: Any, result: Result) -> Result:
        """The search's result, with what only the trainer can tell."""
        updates = self._pace(trainer, result).now
        return dataclasses.replace(
            result,
            steps_per_epoch=result.steps_per_epoch if updates == math.inf else int(updates),
            learning_rate=_peak(self._at_search.curve, result.learning_rate, result.lr_factor),
            lr_reason="as in the checkpoint that this run resumes from" if self._resumed else result.lr_reason,
        )

    def start(
        self, trainer: Any, result: Result, make_optimizers: Callable[[], None], respects_later_rates: bool
    ) -> tuple[Result, CheckpointRecord, LiveRate]:
        """Makes and scales the optimizers. `respects_later_rates` leaves a rate chosen since the search alone."""
        own = self._schedules.rehearse(trainer, self._own) if respects_later_rates else self._at_search
        pace, curve = self._pace(trainer, result), own.curve
        factor = result.lr_factor if _are_close(own.declared_rates, self._at_search.declared_rates) else 1.0
        on_own_clock = self._resumes_own_clock
        if not on_own_clock:
            before_building = self._schedules.saved(trainer)
            with before_building.exits:
                make_optimizers()
                if respects_later_rates and not _are_close(declared_rates(trainer), own.declared_rates):
                    factor, curve = 1.0, None  # the module works out its rate from the batch size
                elif not self._follows_by_itself(trainer, result, curve, factor):
                    on_own_clock = True
                    before_building.restore()
        if on_own_clock:
            with self._schedules.as_written(trainer, self._own):
                make_optimizers()
        schedulers = [each.scheduler for each in trainer.lr_scheduler_configs]
        declared = optimizers.facts(trainer.optimizers[0], schedulers).rate
        warm_up = self._warm_up(trainer, curve, declared, pace, factor)
        result = dataclasses.replace(
            result.with_notes(*pace.notes, *([] if self._resumed else warm_up.notes)),
            lr_factor=factor,
            learning_rate=_peak(curve, declared and declared * factor, factor, warm_up if own.is_timed else None, pace),
        )
        record = CheckpointRecord.of(result, warm_up.steps)
        if on_own_clock:
            self._schedules.steer(trainer, factor, pace, self._own)
            record = record.with_schedule_sizes(self._own)
        else:
            self._schedules.scale(trainer, factor)
        # A run that goes on is at a place of its own on the curve, and one that we left alone is the user's business.
        goes_on = self._resumed or trainer.global_step
        if curve is None or not own.is_timed or goes_on or (factor == 1 and pace.stretch == 1):
            return result, record, LiveRate(trainer, warm_up, lambda *_: None)
        checker = self._schedules.checker(trainer, curve, 1 / pace.stretch, factor)
        return result, record, LiveRate(trainer, warm_up, checker)

    def _follows_by_itself(self, trainer: Any, result: Result, curve: RateCurve | None, factor: float) -> bool:
        """Whether the schedulers that were just built, for the new size, give the user's curve once scaled."""
        own, pace = self._own, self._pace(trainer, result)
        has_own_sizes = (result.batch_size, result.accumulation_steps) == (own.batch_size, own.accumulation_steps)
        if self._resumed or (factor == 1 and has_own_sizes):
            return True
        scaled = curve and self._schedules.curve(trainer, pace, factor)
        return bool(curve and scaled and curve.is_followed_by(scaled, pace.steps, 1 / pace.stretch, factor))

    def _warm_up(
        self, trainer: Any, curve: RateCurve | None, declared: float | None, pace: Pace, factor: float
    ) -> WarmUp:
        if self._resumed:
            return WarmUp(self._resumed.warmup_steps, factor)
        first = trainer.optimizers[0].param_groups[0].get("lr") or 0
        has_own = curve.warms_up if curve else bool(first < 0.99 * (declared or 0))
        return WarmUp.plan(self._options, factor, pace.sure_steps(self._length), has_own)


def _are_close(some: list[float], others: list[float]) -> bool:
    return len(some) == len(others) and all(map(math.isclose, some, others))


def _peak(
    curve: RateCurve | None,
    declared: float | None,
    factor: float,
    warm_up: WarmUp | None = None,
    pace: Pace | None = None,
) -> float | None:
    """The highest live rate. `declared` is the one that the optimizer names, for where the curve does not show it."""
    if curve is None or declared is None:
        return declared
    if not curve.is_whole and curve.rates[-1][0] == curve.peak > curve.rates[0][0]:
        return max(declared, curve.peak * factor)  # still rising
    if not (warm_up and pace and pace.steps and (curve.is_whole or curve.reaches(warm_up.steps / pace.stretch))):
        return curve.peak * factor
    last = int(min(pace.steps, len(curve.rates) * curve.stride * pace.stretch)) - 1
    return highest(lambda update: curve.at(update / pace.stretch)[0] * factor * warm_up.share(update), last)
