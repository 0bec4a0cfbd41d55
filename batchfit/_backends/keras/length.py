"""How much training a `fit` promises, and what in its model needs steps to settle."""

from __future__ import annotations

import inspect
from typing import Any

import keras

from batchfit._backends.keras import internals
from batchfit._backends.keras.internals import Fit
from batchfit._trial.workload import Length, MovingAverage


def length_of(fit: Fit) -> Length:
    given = fit.arguments
    if inspect.isgenerator(given["x"]) and not given["steps_per_epoch"]:
        return Length(1, "a generator does not start over")
    # An optimizer with steps behind it goes on with a run, which should get the size that it had.
    resumes = int(internals.step_counter(internals.optimizers_of(fit.model)[0]).numpy()) > 0
    first_epoch = 0 if resumes else given["initial_epoch"]
    length = Length(max(1, given["epochs"] - first_epoch))
    for callback in fit.callbacks:
        patience = getattr(callback, "patience", None)
        if isinstance(patience, int) and not isinstance(callback, keras.callbacks.ReduceLROnPlateau):
            length = length.or_stopped_after(
                max(0, getattr(callback, "start_from_epoch", 0) - first_epoch) + patience + 1
            )
    return length


def moving_averages(model: Any) -> tuple[MovingAverage, ...]:
    found = [
        MovingAverage(f"{layer.name} ({type(layer).__name__})", layer.momentum, "momentum", follows_batches=True)
        for layer in internals.layers_of(model)
        if isinstance(layer, keras.layers.BatchNormalization) and layer.trainable
    ]
    found += [
        MovingAverage(f"the EMA of {type(optimizer).__name__}", optimizer.ema_momentum, "ema_momentum")
        for optimizer in internals.optimizers_of(model)
        if optimizer.use_ema
    ]
    return tuple(each for each in found if 0 < each.decay < 1)
