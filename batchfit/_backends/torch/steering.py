"""Scales any scheduler, without knowing its class.

The scheduler goes on in its own rates and its own steps, and the optimizer gets a multiple of what it sets.
"""

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.optim import lr_scheduler

from batchfit._backends.torch import schedules
from batchfit._plan.curve import RateCurve

#: timm's schedulers have the second.
_STEP_METHODS = ("step", "step_update")
_CHECKED_STEPS = 1000


class Clock:
    """How a scheduler's own time goes beside the run's. This one keeps the same time."""

    def steps_due(self) -> int:
        """How many steps one call of `step()` stands for."""
        return 1

    def user_time(self, argument: Any) -> Any:
        """What to tell a scheduler that is called with the time."""
        return argument

    def user_run(self) -> contextlib.AbstractContextManager[Any]:
        """Surrounds each step, for a scheduler that looks up the time or the run's length by itself."""
        return contextlib.nullcontext()


@dataclasses.dataclass
class _Steering:
    """Shared by the schedulers of one optimizer."""

    factor: float = 1.0
    #: One of them is stepping, and so the rates are unscaled for any that it calls.
    is_stepping: bool = False


def _multiply_live_rates(optimizer: torch.optim.Optimizer, schedulers: Iterable[Any], factor: float) -> None:
    for group in optimizer.param_groups:
        schedules.multiply(group, ["lr"], factor)
    for scheduler in schedulers:
        schedules.multiply(vars(scheduler), ["_last_lr"], factor)


def _steps_left(scheduler: Any) -> int:
    """OneCycleLR raises past its end, which a short last batch can reach where the data's length is not known."""
    if isinstance(scheduler, lr_scheduler.OneCycleLR):
        return scheduler.total_steps - scheduler.last_epoch
    return sys.maxsize


def _stepping(plain: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(plain)
    def step(scheduler: Any, *args: Any, **kwargs: Any) -> Any:
        steering, clock = scheduler.batchfit_steering, scheduler.batchfit_clock
        if steering.is_stepping:
            return plain(scheduler, *args, **kwargs)
        is_told_the_time = any(value is not None for value in (*args, *kwargs.values()))
        steps = 1 if is_told_the_time else min(clock.steps_due(), _steps_left(scheduler))
        args = tuple(map(clock.user_time, args))
        kwargs = {name: clock.user_time(value) for name, value in kwargs.items()}
        returned = None
        steering.is_stepping = True
        _multiply_live_rates(scheduler.optimizer, [scheduler], 1 / steering.factor)
        try:
            with clock.user_run():
                for _ in range(steps):
                    returned = plain(scheduler, *args, **kwargs)
        finally:
            _multiply_live_rates(scheduler.optimizer, [scheduler], steering.factor)
            steering.is_stepping = False
        return returned

    return step


def _steered_class(kind: Any) -> Any:
    """A class for one scheduler, since its attributes would get into its `state_dict`.

    That state holds the rates as `schedules.scale` leaves them, so that it means the same to a plain scheduler.
    """

    def state_dict(scheduler: Any) -> Any:
        parts = schedules.with_parts([scheduler])
        unscaled = [dict(vars(part)) for part in parts]
        try:
            for part in parts:
                schedules.multiply(vars(part), schedules.SETTINGS, scheduler.batchfit_steering.factor)
            return dict(kind.state_dict(scheduler))
        finally:
            for part, attributes in zip(parts, unscaled, strict=True):
                vars(part).update(attributes)

    def load_state_dict(scheduler: Any, state: Any) -> None:
        kind.load_state_dict(scheduler, state)
        for part in schedules.with_parts([scheduler]):
            schedules.multiply(vars(part), schedules.SETTINGS, 1 / scheduler.batchfit_steering.factor)

    members: dict[str, Any] = {name: _stepping(getattr(kind, name)) for name in _STEP_METHODS if hasattr(kind, name)}
    members |= {"state_dict": state_dict, "load_state_dict": load_state_dict, "__module__": kind.__module__}
    members["__reduce_ex__"] = lambda scheduler, _: (object.__new__, (kind,), vars(scheduler))  # as the plain class
    return type(kind)(kind.__name__, (kind,), members)


def _is_steered(scheduler: Any) -> bool:
    return hasattr(scheduler, "batchfit_steering")


def steer(
    optimizer: torch.optim.Optimizer,
    schedulers: Sequence[Any],
    factor: float,
    clock_of: Callable[[Any], Clock] | None = None,
) -> None:
    """Multiply whatever the schedulers set by `factor`, on top of any earlier one."""
    steering = next((scheduler.batchfit_steering for scheduler in schedulers if _is_steered(scheduler)), _Steering())
    steering.factor *= factor
    _multiply_live_rates(optimizer, schedulers, factor)
    for scheduler in schedulers:
        if not _is_steered(scheduler):
            scheduler.__class__ = _steered_class(type(scheduler))
        type(scheduler).batchfit_steering = steering
        type(scheduler).batchfit_clock = clock_of(scheduler) if clock_of else Clock()


def scale_for_good(optimizer: torch.optim.Optimizer, factor: float) -> None:
    """Scales the learning rate in whichever way is seen to outlast the steps of the optimizer's schedulers."""
    schedulers = schedules.outermost(schedules.schedulers_of(optimizer))
    are_built_in = all(type(part).__module__ == lr_scheduler.__name__ for part in schedules.with_parts(schedulers))
    if not any(map(_is_steered, schedulers)) and (are_built_in or _keeps_scale(optimizer, schedulers, factor)):
        schedules.scale(optimizer, schedulers, factor)
    else:
        steer(optimizer, schedulers, factor)


def _keeps_scale(optimizer: torch.optim.Optimizer, schedulers: Sequence[Any], factor: float) -> bool:
    def advance(_: int) -> None:
        for scheduler in schedulers:
            scheduler.step()

    unscaled, scaled = (
        schedules.preview([optimizer], schedulers, advance, _CHECKED_STEPS, tried) for tried in (1, factor)
    )
    if unscaled is None or scaled is None:
        return False
    return RateCurve(unscaled, 1, True).is_followed_by(RateCurve(scaled, 1, True), _CHECKED_STEPS, 1, factor)
