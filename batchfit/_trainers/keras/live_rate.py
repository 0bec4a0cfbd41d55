"""What has to hold only while `fit` runs: the warm-up, and the factor and clock for rates of the user's own code."""

import contextlib
import functools
import io
import math
from collections.abc import Callable, Sequence
from typing import Any

import keras

from batchfit._backends.keras import internals, rates
from batchfit._plan.curve import TOLERANCE, runs_down_at
from batchfit._plan.plan import Plan
from batchfit._plan.rates import report_other_rate
from batchfit._trial.closures import outer_variables
from batchfit._trial.snapshot import Snapshot

_MOST_EPOCHS_AHEAD = 1000
#: Batches at the start of a fit that check the rate. After them only the first of each epoch does.
_FIRST_CHECKS = 2


def schedulers_in(callbacks: Sequence[Any]) -> list[Any]:
    return [callback for callback in callbacks if isinstance(callback, keras.callbacks.LearningRateScheduler)]


def _users_function(callback: Any) -> Callable[..., float]:
    return getattr(callback.schedule, "unscaled", callback.schedule)


def _ask(schedule: Callable[..., float], epoch: int, rate: float) -> float:
    try:
        return float(schedule(epoch, rate))
    except TypeError:  # Keras also allows schedule(epoch)
        return float(schedule(epoch))


def coming_rates(
    optimizer: keras.Optimizer, callbacks: Sequence[Any], factor: float, speed: float, epochs: range, batches: int
) -> Callable[[int], float]:
    """The rate at each batch of this fit, before any warm-up of ours. Call it once `rates.scale` has been."""
    if not rates.is_number(optimizer):
        rate_at = rates.as_numbers(optimizer, _live_schedule(optimizer, factor, speed))
        done = int(internals.step_counter(optimizer).numpy())
        return lambda batch: rate_at(done + batch)
    rate = rates.stored_rate(optimizer) or 0.0
    # A run that keeps its rate has no need of the risk that a function cannot be put back.
    functions = [_users_function(scheduler) for scheduler in schedulers_in(callbacks) if factor != 1]
    by_epoch = [unscaled * factor for unscaled in _run_ahead(functions, rate / factor, epochs)] or [rate]
    return lambda batch: by_epoch[min(batch // batches, len(by_epoch) - 1)]


def _run_ahead(functions: Sequence[Callable[..., float]], first_rate: float, epochs: range) -> list[float]:
    """The rate of each epoch. A function may print, keep a state, or need results that the run does not have yet."""
    snapshot = Snapshot([], functions)
    for function in functions:
        for value, rebind in outer_variables(function):
            snapshot.on_restore(functools.partial(rebind, value))
            snapshot.add(value)

    def ask_for(asked: range) -> list[float]:
        rate, seen = first_rate, []
        with contextlib.suppress(Exception):
            for epoch in asked if functions else ():
                for function in functions:
                    rate = _ask(function, epoch, rate)
                seen.append(rate)
        snapshot.restore()
        return seen

    with snapshot, contextlib.redirect_stdout(io.StringIO()):
        is_repeatable = ask_for(epochs[:1]) == ask_for(epochs[:1])
        return ask_for(epochs[:_MOST_EPOCHS_AHEAD]) if is_repeatable else []


def is_sized_for(optimizer: keras.Optimizer, batches: int) -> bool:
    """Whether a schedule of the user's runs down to nothing just as this many batches end."""
    if not rates.counts_steps(optimizer) or rates.has_built_in_schedule(optimizer):
        return False
    return runs_down_at(rates.as_numbers(optimizer, rates.scaled_schedule(optimizer)), batches)


def _live_schedule(optimizer: keras.Optimizer, factor: float, speed: float) -> Callable[[Any], Any]:
    """Keras's own schedules were rebuilt, and already hold the factor and the pace."""
    if rates.has_built_in_schedule(optimizer):
        return rates.scaled_schedule(optimizer)
    return rates.scaled_schedule(optimizer, factor, speed)


class LiveRate:
    def __init__(
        self, model: keras.Model, callbacks: Sequence[Any], plan: Plan, speed: float, earlier: Plan | None
    ) -> None:
        """`speed` is the user's own batches for each of this run's. `earlier` is the plan of a run that goes on."""
        #: The batches of this run that one execution of the earlier run stood for.
        self._last_call = model.steps_per_execution * plan.accumulation_steps / (earlier or plan).accumulation_steps
        self._model, self._plan, factor = model, plan, plan.lr_factor
        #: The optimizer's counts of batches at which the ramp starts and ends.
        self._start = round(plan.warm_up.first_update * plan.accumulation_steps)
        self._end = self._start + plan.warm_up.updates * plan.accumulation_steps
        optimizers = internals.optimizers_of(model)
        self._numbers = [optimizer for optimizer in optimizers if rates.is_number(optimizer)]
        self._scheduled = [optimizer for optimizer in optimizers if not rates.is_number(optimizer)]
        self._schedulers = schedulers_in(callbacks)
        self._plateaus = [callback for callback in callbacks if isinstance(callback, keras.callbacks.ReduceLROnPlateau)]
        self._done: int | None = None
        #: The share of the full rate that the optimizers hold now.
        self._share = 1.0
        #: Whether each batch needs `before_batch`, and not only the first of an epoch.
        self.is_active = bool(self._numbers) and (plan.warm_up.updates > 0 or factor != 1)
        self._is_checking, self._checks_left = bool(self._numbers) and factor != 1, _FIRST_CHECKS
        restores = any(isinstance(callback, keras.callbacks.BackupAndRestore) for callback in callbacks)
        #: What the first optimizer should hold, or None until a backup has been loaded.
        self._promised = rates.read(self._numbers[0]) if self._numbers and not restores else None
        for optimizer in self._scheduled:
            needed = plan.warm_up.updates or (not rates.has_built_in_schedule(optimizer) and (factor, speed) != (1, 1))
            ramped = self._ramped(_live_schedule(optimizer, factor, speed))
            internals.replace_schedule(optimizer, ramped if needed else None)
        for callback in self._schedulers:
            callback.schedule = self._scaled(_users_function(callback))
        for callback in self._plateaus:
            callback.min_lr = vars(callback).setdefault("_unscaled_min_lr", callback.min_lr) * factor

    def share_at(self, batches_done: float) -> float:
        return self._plan.warm_up.share((batches_done - self._start) / self._plan.accumulation_steps)

    def _ramped(self, rate_at: Callable[[Any], Any]) -> Callable[[Any], Any]:
        first, steps = self.share_at(self._start), max(1, self._end - self._start)

        def ramped(step: Any) -> Any:
            progress = keras.ops.clip((keras.ops.cast(step, "float32") - self._start) / steps, 0.0, 1.0)
            return rate_at(step) * (1 - (1 - first) * (1 - progress))

        return ramped

    def _scaled(self, schedule: Callable[..., float]) -> Callable[[int, float], float]:
        """The user's function goes on thinking in unscaled rates, whether it uses the last one or not."""

        def scaled(epoch: int, rate: float) -> float:
            self._catch_up()
            now = self._plan.lr_factor * self._share
            plain = rate / now
            wanted = _ask(schedule, epoch, plain)
            self._promised = rate if wanted == plain else wanted * now
            return self._promised

        scaled.unscaled = schedule  # type: ignore[attr-defined]
        return scaled

    def _catch_up(self) -> None:
        """Reads the steps done, as late as possible: a callback may load a backup from part-way up the ramp."""
        if self._done is None and self.is_active:
            self._done = int(internals.step_counter(self._numbers[0]).numpy())
            if self._done > self._start:
                self._share = self.share_at(self._done - self._last_call)

    def before_batch(self, starts_epoch: bool) -> None:
        if not (self.is_active or self._is_checking):
            return
        internals.sync_state(self._model)
        self._catch_up()
        assert self._done is not None
        if self._is_checking and (starts_epoch or self._checks_left > 0):
            self._check(rates.read(self._numbers[0]))
        if self.is_active:
            self._set_share(self.share_at(self._done))
            self._checks_left -= 1
            self.is_active = self._done < self._end or self._checks_left > 0
            self._done += self._model.steps_per_execution

    def _check(self, rate: float) -> None:
        promised = rate if self._promised is None else self._promised
        cuts = [max(promised * plateau.factor, plateau.min_lr) for plateau in self._plateaus]
        if self._promised is None or any(math.isclose(rate, cut, rel_tol=1e-4) for cut in cuts):
            self._promised = rate
        elif not math.isclose(rate, promised, rel_tol=TOLERANCE):
            done = 0 if self._checks_left > 0 else math.inf
            report_other_rate(rate, promised, self._plan.lr_factor, done, self._plan.rule.is_assigned)
            self._is_checking = False

    def _set_share(self, share: float) -> None:
        # Relative to what is there, so that a change by another callback is kept.
        if share != self._share:
            for optimizer in self._numbers:
                optimizer.learning_rate = rates.read(optimizer) / self._share * share
            self._promised = self._promised and self._promised / self._share * share
            self._share = share

    @property
    def cuts_on_plateaus(self) -> bool:
        return bool(self._plateaus)

    def finish(self) -> None:
        self._set_share(1.0)
        for optimizer in self._scheduled:
            internals.replace_schedule(optimizer, None)
        if self._scheduled:
            self._model.make_train_function(force=True)
        for callback in self._schedulers:
            callback.schedule = callback.schedule.unscaled
        for callback in self._plateaus:
            callback.min_lr = vars(callback).pop("_unscaled_min_lr")
