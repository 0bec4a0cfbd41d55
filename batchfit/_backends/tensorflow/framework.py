"""TensorFlow's answers about step functions and pipelines."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from batchfit._backends.framework import Framework, State
from batchfit._backends.tensorflow import device
from batchfit._backends.tensorflow.pipelines import Pipeline
from batchfit._backends.tensorflow.state import TensorFlowSaver, variables_in
from batchfit._trial.frames import Layers
from batchfit._trial.workload import Device, Weight


def variables_of(state: State) -> list[Any]:
    return list({id(each): each for root in state for each in variables_in(root)}.values())


class TensorFlow(Framework):
    packages = ("tensorflow",)
    saver = TensorFlowSaver()

    def owns(self, state: State) -> bool:
        return any(isinstance(each, tf.__internal__.tracking.Trackable) for each in state)

    def device(self, state: State) -> Device:
        return device.TensorFlowDevice(device.default_device(variables_of(state)), lambda: variables_of(state))

    def devices_in_use(self) -> list[Device]:
        return device.devices_in_use()

    def weights(self, state: State) -> list[Weight]:
        return [
            Weight(each.name, tuple(each.shape), device.nbytes(each), each.trainable) for each in variables_of(state)
        ]

    def layers(self, state: State) -> Layers:
        modules = [each for root in state if isinstance(root, tf.Module) for each in root.submodules]
        return {id(each): (each.name, type(each).__name__) for each in modules}

    def rebatch(self, data: object, size: int) -> Any:
        return Pipeline(data).rebatch(size) if isinstance(data, tf.data.Dataset) else None
