"""A trainer's schedulers: how each is stepped, the curve that they give, and scaling them."""

import contextlib
import dataclasses
import functools
import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from batchfit._backends.torch import optimizers, schedules, steering
from batchfit._plan.curve import RateCurve
from batchfit._plan.pace import Pace
from batchfit._plan.run import Sizes
from batchfit._trainers.lightning import internals, length
from batchfit._trainers.lightning.attribute import Attribute
from batchfit._trainers.lightning.base import Trainer
from batchfit._trainers.lightning.data import Loaders
from batchfit._trial.snapshot import Snapshot

#: A scheduler takes some tens of microseconds a step, so this many take seconds.
_MOST_STEPS_AHEAD = 100_000
_FOR_EVER = 1 << 62
#: The factor in an optimizer that `configure_optimizers` returns again in a second fit, and whether it is steered.
_in_effect: weakref.WeakKeyDictionary[Any, tuple[float, bool]] = weakref.WeakKeyDictionary()


def schedulers_in(trainer: Trainer) -> list[Any]:
    """The schedulers that the trainer was given, and then those that the module keeps to itself."""
    kept = list(vars(trainer.lightning_module).values())
    kept += [item for value in kept if isinstance(value, list | tuple) for item in value[:16]]
    given = [config.scheduler for config in trainer.lr_scheduler_configs]
    by_module = [
        scheduler for optimizer in trainer.optimizers for scheduler in schedules.schedulers_of(optimizer, kept)
    ]
    return schedules.outermost(given + by_module)


def _reacts_to_a_metric(trainer: Trainer, scheduler: Any) -> bool:
    declared = any(
        config.reduce_on_plateau and config.scheduler is scheduler for config in trainer.lr_scheduler_configs
    )
    return declared or isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau)


def _user_steps(steps: int, speed: float) -> int:
    """The steps that the user's run has finished when this one has taken `steps`."""
    return math.floor(steps * speed + 1e-6)


class _UserClock(steering.Clock):
    def __init__(
        self,
        trainer: Trainer,
        pace: Pace,
        counts_updates: bool,
        as_written: Callable[[], contextlib.AbstractContextManager[None]],
    ) -> None:
        self._trainer, self._counts_updates, self._as_written = trainer, counts_updates, as_written
        self._update_speed = 1 / pace.stretch
        # Epochs go at another speed only where `max_steps` makes their number change.
        self._epoch_speed = pace.epoch_stretch / pace.stretch
        # With an update or two an epoch, a count of epochs keeps up with the updates too.
        self._may_be_told_updates = counts_updates or pace.now > 2
        #: The epoch and the update of the first call, which in a resumed run is part-way, and of the latest.
        self._first: tuple[int, int] | None = None
        self._latest = (-1, -1)
        self._calls = self._steps = 0

    def steps_due(self) -> int:
        epoch, update = self._trainer.current_epoch, internals.updates_done(self._trainer)
        # One that the module steps shows what it counts by being called twice in an epoch.
        self._counts_updates |= epoch == self._latest[0] and update != self._latest[1]
        self._first, self._latest = self._first or (epoch, update), (epoch, update)
        self._calls += 1
        first_epoch, first_update = self._first
        start, speed = (first_update, self._update_speed) if self._counts_updates else (first_epoch, self._epoch_speed)
        due = max(0, _user_steps(start + self._calls, speed) - _user_steps(start, speed) - self._steps)
        self._steps += due
        return due

    @contextlib.contextmanager
    def user_run(self) -> Iterator[None]:
        trainer = self._trainer
        with self._as_written(), internals.progress_pretended(trainer) as set_progress:
            set_progress(trainer.current_epoch, _user_steps(trainer.global_step, self._update_speed))
            yield

    def user_time(self, argument: Any) -> Any:
        """A whole number that keeps up with the updates is a count of them. A count of epochs needs no change."""
        if self._may_be_told_updates and type(argument) is int and abs(argument - self._trainer.global_step) <= 1:
            return _user_steps(argument, self._update_speed)
        return argument


@dataclasses.dataclass(frozen=True)
class Rehearsal:
    """What `configure_optimizers` gives at the user's own size."""

    declared_rates: list[float]
    #: None where a scheduler needs what only the run can give it.
    curve: RateCurve | None
    #: False if the module steps a scheduler itself. The curve then has its shape, but may be on the wrong time scale.
    is_timed: bool

    def declares(self, rates: list[float]) -> bool:
        return len(rates) == len(self.declared_rates) and all(map(math.isclose, rates, self.declared_rates))


@dataclasses.dataclass(frozen=True)
class _Stepping:
    scheduler: Any
    with_updates: bool
    frequency: int = 1
    by_trainer: bool = False


def _steppings(trainer: Trainer) -> list[_Stepping]:
    """One that the module steps is taken to go with the updates, where a new size does most to it."""
    stepped = trainer.lr_scheduler_configs if trainer.lightning_module.automatic_optimization else []
    configs = {id(config.scheduler): config for config in stepped}
    return [
        _Stepping(scheduler, config.interval == "step", config.frequency, by_trainer=True)
        if (config := configs.get(id(scheduler)))
        else _Stepping(scheduler, with_updates=True)
        for scheduler in schedulers_in(trainer)
    ]


def is_stepped_by_the_module(trainer: Trainer) -> bool:
    """Whether any scheduler is."""
    return not all(stepping.by_trainer for stepping in _steppings(trainer))


def _declared_rates(trainer: Trainer) -> list[float]:
    return [optimizers.facts(optimizer).rate or 0 for optimizer in trainer.optimizers]


class Schedules:
    """Builds and scales the optimizers and schedulers of a fit."""

    def __init__(self, train: Loaders, attribute: Attribute) -> None:
        self._train, self._attribute = train, attribute
        #: The trials' optimizers. They matter where `configure_optimizers` returns the same objects each time.
        self._optimizers: list[Any] = []
        self._schedulers: list[Any] = []

    def note_built(self, trainer: Trainer) -> list[Any]:
        self._optimizers, self._schedulers = list(trainer.optimizers), schedulers_in(trainer)
        return self._schedulers

    def saved(self, trainer: Trainer) -> Snapshot:
        """All that building them may change."""
        roots = (trainer.lightning_module, trainer.strategy, *self._optimizers, *self._schedulers)
        return schedules.saved_but_for_weights(*roots)

    def _undo_earlier_fit(self) -> None:
        for optimizer in filter(_in_effect.__contains__, self._optimizers):
            factor, is_steered = _in_effect.pop(optimizer)
            undo = steering.steer if is_steered else schedules.scale
            undo(optimizer, schedules.schedulers_of(optimizer, self._schedulers), 1 / factor)

    @contextlib.contextmanager
    def as_written(self, trainer: Trainer, user_sizes: Sizes) -> Iterator[None]:
        """Inside, `configure_optimizers` sees the run as if the user had written these sizes."""
        batches = length.batches_per_epoch(trainer, self._train, user_sizes.batch_size)
        loaders = self._train.stand_ins(user_sizes.batch_size)
        with (
            self._attribute.at(self._train.attribute_value(user_sizes.batch_size)),
            internals.training_announced(trainer, loaders, batches, user_sizes.accumulation_steps),
        ):
            yield

    def rehearse(self, trainer: Trainer, user_sizes: Sizes) -> Rehearsal:
        self._undo_earlier_fit()
        pace = length.pace_of(trainer, self._train, user_sizes, user_sizes)
        with self.saved(trainer), self.as_written(trainer, user_sizes):
            trainer.strategy.setup_optimizers(trainer)
            is_timed = not is_stepped_by_the_module(trainer)
            return Rehearsal(_declared_rates(trainer), self.curve(trainer, pace), is_timed)

    def declared_at(self, trainer: Trainer, sizes: Sizes) -> list[float]:
        with self.saved(trainer), self.as_written(trainer, sizes):
            trainer.strategy.setup_optimizers(trainer)
            return _declared_rates(trainer)

    def curve(self, trainer: Trainer, pace: Pace, factor: float = 1.0) -> RateCurve | None:
        """Runs the trainer's schedulers ahead, scaled by `factor`, and puts them back. None if they cannot be."""
        module, accumulation = trainer.lightning_module, trainer.accumulate_grad_batches
        timed = [stepping for stepping in _steppings(trainer) if not _reacts_to_a_metric(trainer, stepping.scheduler)]
        if not timed:
            stride, count = _FOR_EVER, 1.0
        elif pace.now == math.inf and not all(stepping.with_updates for stepping in timed):
            return None
        else:
            stride = 1 if any(stepping.with_updates for stepping in timed) else max(1, int(pace.now))
            count = pace.steps / stride

        def advance(strides: int) -> None:
            epoch, in_epoch = divmod(strides * stride - 1, pace.now)
            set_progress(int(epoch), strides * stride)
            for stepping in timed:
                tick = (in_epoch + 1) * accumulation if stepping.with_updates else epoch + 1
                if tick % stepping.frequency or not (stepping.with_updates or in_epoch + 1 == pace.now):
                    continue
                if stepping.by_trainer:
                    module.lr_scheduler_step(stepping.scheduler, None)
                else:
                    stepping.scheduler.step()

        ahead = math.ceil(min(count, _MOST_STEPS_AHEAD))
        with internals.progress_pretended(trainer) as set_progress:
            seen = schedules.preview(trainer.optimizers, schedulers_in(trainer), advance, ahead, factor, [module])
        return None if seen is None else RateCurve(seen, stride, is_whole=ahead >= count)

    def scale(self, trainer: Trainer, factor: float) -> None:
        for optimizer in trainer.optimizers:
            schedules.scale(optimizer, schedules.schedulers_of(optimizer, schedulers_in(trainer)), factor)
            _in_effect[optimizer] = (factor, False)

    def steer(self, trainer: Trainer, factor: float, pace: Pace, user_sizes: Sizes) -> None:
        """Scales and paces schedulers that were built for the user's size."""
        as_written = functools.partial(self.as_written, trainer, user_sizes)
        clocks = {
            id(stepping.scheduler): _UserClock(trainer, pace, stepping.with_updates and stepping.by_trainer, as_written)
            for stepping in _steppings(trainer)
        }
        for optimizer in trainer.optimizers:
            schedulers = schedules.schedulers_of(optimizer, schedulers_in(trainer))
            steering.steer(optimizer, schedulers, factor, lambda scheduler: clocks[id(scheduler)])
            _in_effect[optimizer] = (factor, True)

    def checker(
        self, trainer: Trainer, curve: RateCurve, speed: float, factor: float
    ) -> Callable[[float, int], float | None]:
        """A function of a live rate and its update, which gives the promised rate if that is another."""
        steppings = _steppings(trainer)
        may_be_cut = any(_reacts_to_a_metric(trainer, stepping.scheduler) for stepping in steppings)

        def promised_instead(rate: float, update: int) -> float | None:
            if not curve.reaches(update * speed) or curve.allows([rate / factor], update, speed):
                return None
            promised = curve.at(update * speed)[0] * factor
            return None if may_be_cut and update and rate < promised else promised

        return promised_instead
