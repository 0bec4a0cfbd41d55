"""Keras's answers about step functions, optimizers and datasets."""

from __future__ import annotations

from typing import Any

import keras

from batchfit._backends.framework import Framework, State
from batchfit._backends.keras import feeds, internals, rates, regrouping, steps
from batchfit._backends.keras.state import KINDS, KerasSaver
from batchfit._trial.frames import Layers
from batchfit._trial.workload import Device, OptimizerFacts, Weight


def _layers(state: State) -> list[Any]:
    return [layer for each in state if isinstance(each, keras.Layer) for layer in internals.layers_of(each)]


class Keras(Framework):
    packages = ("keras",)
    saver = KerasSaver()

    def owns(self, state: State) -> bool:
        return any(isinstance(each, KINDS) for each in state)

    def device(self, state: State) -> Device:
        return steps.device_of(state)

    def weights(self, state: State) -> list[Weight]:
        weights = {id(weight): weight for each in state if isinstance(each, keras.Layer) for weight in each.weights}
        return [
            Weight(each.path, tuple(each.shape), steps.variable_bytes(each), each.trainable)
            for each in weights.values()
        ]

    def layers(self, state: State) -> Layers:
        return {
            id(each): (each.name, type(each).__name__) for each in _layers(state) if not isinstance(each, keras.Model)
        }

    def optimizer_bytes(self, state: State) -> int | None:
        given = [
            part for each in state if isinstance(each, keras.optimizers.Optimizer) for part in internals.parts_of(each)
        ]
        compiled = [part for each in state if isinstance(each, keras.Model) for part in internals.optimizers_of(each)]
        variables = {id(variable): variable for each in given + compiled for variable in each.variables}
        return sum(map(steps.variable_bytes, variables.values())) if variables else None

    def optimizer_facts(self, optimizer: object) -> OptimizerFacts | None:
        if not isinstance(optimizer, keras.optimizers.Optimizer):
            return None
        return rates.facts(internals.parts_of(optimizer)[0])

    def scale(self, optimizer: Any, factor: float) -> None:
        for part in internals.parts_of(optimizer):
            if not rates.scale(part, factor):
                internals.replace_schedule(part, rates.scaled_schedule(part, factor))

    def rebatch(self, data: object, size: int) -> Any:
        if not isinstance(data, keras.utils.PyDataset):
            return None
        with feeds.preserving() as snapshot:
            snapshot.add_generators_of(data)
            return regrouping.Resizer(data).resized(size)
