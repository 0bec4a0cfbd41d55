"""Keras's answers about step functions, optimizers and datasets."""

from collections.abc import Iterator
from typing import Any

import keras

from batchfit._backends.framework import Framework, State
from batchfit._backends.keras import internals, layer_internals, rates, steps
from batchfit._backends.keras.generators import from_generator
from batchfit._backends.keras.py_datasets import from_py_dataset
from batchfit._backends.keras.state import KINDS, KerasSaver
from batchfit._data.data import Data
from batchfit._data.scan import Scan
from batchfit._plan.run import OptimizerFacts
from batchfit._trial.device import Device
from batchfit._trial.observation import Saving
from batchfit._trial.workload import Anatomy, Weight


class Keras(Framework):
    packages = ("keras",)
    saver = KerasSaver()

    def owns(self, state: State) -> bool:
        return any(isinstance(root, KINDS) for root in state)

    def device(self, state: State) -> Device:
        return steps.device_of(state)

    def anatomy(self, state: State) -> Anatomy:
        roots = [root for root in state if isinstance(root, keras.Layer)]
        variables = {id(weight): weight for root in roots for weight in root.weights}
        weights = [
            Weight(weight.path, tuple(weight.shape), internals.variable_bytes(weight), weight.trainable)
            for weight in variables.values()
        ]
        layers = [layer for root in roots for layer in internals.layers_of(root) if not isinstance(layer, keras.Model)]
        optimizers = [part for root in roots if isinstance(root, keras.Model) for part in internals.optimizers_of(root)]
        for root in state:
            if isinstance(root, keras.optimizers.Optimizer):
                optimizers += internals.parts_of(root)
        slots = {id(slot): internals.variable_bytes(slot) for optimizer in optimizers for slot in optimizer.variables}
        names = {id(layer): (layer.name, type(layer).__name__) for layer in layers}
        seen = {
            Saving.HALF_PRECISION: any(layer.compute_dtype in ("float16", "bfloat16") for layer in layers),
            Saving.CHECKPOINTING: any(map(layer_internals.is_rematerialized, layers)),
        }
        has_batch_norm, savings = any(map(internals.batch_norms_of, roots)), frozenset(filter(seen.__getitem__, seen))
        return Anatomy(weights, names, sum(slots.values()) if slots else None, has_batch_norm, savings)

    def optimizer_facts(self, optimizer: object) -> OptimizerFacts | None:
        if not isinstance(optimizer, keras.optimizers.Optimizer):
            return None
        return rates.facts(internals.parts_of(optimizer)[0])

    def scale(self, optimizer: keras.Optimizer, factor: float) -> None:
        for part in internals.parts_of(optimizer):
            if not rates.scale(part, factor):
                internals.replace_schedule(part, rates.scaled_schedule(part, factor))

    def data(self, source: Any, scan: Scan | None) -> Data | None:
        if isinstance(source, keras.utils.PyDataset):
            return from_py_dataset(source, scan)
        return from_generator(source, scan) if scan and isinstance(source, Iterator) else None


FRAMEWORK = Keras()
