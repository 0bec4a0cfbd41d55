"""Reads and scales the rate of Keras's optimizers: plain numbers, Keras's schedules, and the user's own."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras

from batchfit._backends.keras import internals
from batchfit._plan.curve import highest
from batchfit._plan.run import OptimizerFacts

_RATES = ("initial_learning_rate", "end_learning_rate", "warmup_target", "values")
_LENGTHS = ("decay_steps", "first_decay_steps", "warmup_steps", "boundaries")
_PROBED_STEPS = tuple(4**power for power in range(11))


def is_number(optimizer: keras.Optimizer) -> bool:
    return isinstance(internals.rate_of(optimizer), keras.Variable)


def has_built_in_schedule(optimizer: keras.Optimizer) -> bool:
    """One of Keras's own, which can be rebuilt from its config and so loads without batchfit."""
    kind = type(internals.rate_of(optimizer))
    return getattr(keras.optimizers.schedules, kind.__name__, None) is kind


def counts_steps(optimizer: keras.Optimizer) -> bool:
    return isinstance(internals.rate_of(optimizer), keras.optimizers.schedules.LearningRateSchedule)


def read(optimizer: keras.Optimizer) -> float:
    return float(internals.rate_of(optimizer).numpy())


def _as_typed(rate: float) -> float:
    """0.001 comes back from float32 as 0.0010000000475. Scaling what was typed gives what the user would type."""
    return float(f"{rate:.7g}")


def scaled_schedule(optimizer: keras.Optimizer, factor: float = 1.0, speed: float = 1.0) -> Callable[[Any], Any]:
    """A schedule or a function, times `factor`, in a run that gets through its steps `speed` times as fast."""
    rate = internals.rate_of(optimizer)

    def rate_at(step: Any) -> Any:
        if not counts_steps(optimizer):
            return rate() * factor
        if speed != 1:
            step = keras.ops.cast(keras.ops.round(keras.ops.cast(step, "float32") * speed), step.dtype)
        return rate(step) * factor

    return rate_at


def as_numbers(optimizer: keras.Optimizer, rate_at: Callable[[Any], Any]) -> Callable[[int], float]:
    dtype = internals.step_counter(optimizer).dtype

    @functools.cache
    def number_at(step: int) -> float:
        with _without_compiling():
            return _as_typed(float(rate_at(keras.ops.convert_to_tensor(step, dtype))))

    return number_at


def _without_compiling() -> contextlib.AbstractContextManager[Any]:
    """JAX would compile a schedule's branches anew for each step that it is asked about."""
    if keras.backend.backend() != "jax":
        return contextlib.nullcontext()
    import jax

    return jax.disable_jit()


def stored_rate(optimizer: keras.Optimizer) -> float | None:
    """The number, or the highest that one of Keras's schedules names. None for a schedule of the user's."""
    if is_number(optimizer):
        return _as_typed(read(optimizer))
    if not has_built_in_schedule(optimizer):
        return None
    config = internals.rate_of(optimizer).get_config()
    return max(map(float, keras.tree.flatten([config[name] for name in _RATES if config.get(name) is not None])))


def _peak(optimizer: keras.Optimizer) -> float:
    """The highest learning rate. A schedule may do anything past its end, so it is followed until it falls."""
    if (stored := stored_rate(optimizer)) is not None:
        return stored
    rate_at = as_numbers(optimizer, scaled_schedule(optimizer))
    falls = (step for step in _PROBED_STEPS if rate_at(step) < rate_at(step // 4))
    return highest(rate_at, next(falls, _PROBED_STEPS[-1]))


def facts(optimizer: keras.Optimizer, others: Sequence[Any] = ()) -> OptimizerFacts:
    lineage = tuple(kind.__name__ for kind in type(optimizer).__mro__)
    first = OptimizerFacts(lineage, _peak(optimizer), bool(getattr(optimizer, "momentum", 0)))
    return dataclasses.replace(first, others=tuple(map(facts, others)))


def _stretched(steps: float, ratio: float) -> float:
    """The scaled length, unrounded: a short period would drift further from the user's curve in each cycle."""
    length = round(steps * ratio, 6)
    return int(length) if length == int(length) else length


def scale(optimizer: keras.Optimizer, factor: float, stretch: float = 1.0) -> bool:
    """Change the rate for good. False if it is a schedule or function of the user's, which cannot be rebuilt."""
    if is_number(optimizer):
        if factor != 1:
            optimizer.learning_rate = _as_typed(read(optimizer)) * factor
        return True
    if not has_built_in_schedule(optimizer):
        return False
    schedule = internals.rate_of(optimizer)
    config = schedule.get_config()
    for name in config.keys() & {*_RATES, *_LENGTHS}:
        if config[name] is not None:
            change = (lambda rate: rate * factor) if name in _RATES else (lambda steps: _stretched(steps, stretch))
            config[name] = keras.tree.map_structure(change, config[name])
    if "boundaries" in config:  # compared with the step, as whole numbers
        config["boundaries"] = [int(boundary) for boundary in config["boundaries"]]
    optimizer.learning_rate = type(schedule).from_config(config)
    return True
