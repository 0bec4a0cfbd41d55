"""TensorFlow's answers about step functions and pipelines."""

from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context

from batchfit._backends.framework import Framework, State
from batchfit._backends.tensorflow import device
from batchfit._backends.tensorflow.data import from_pipeline
from batchfit._backends.tensorflow.state import TensorFlowSaver, variables_in
from batchfit._data.data import Data
from batchfit._data.scan import Scan
from batchfit._trial.device import Device
from batchfit._trial.workload import Anatomy, Weight


def variables_of(state: State) -> list[Any]:
    return list({id(variable): variable for root in state for variable in variables_in(root)}.values())


class TensorFlow(Framework):
    packages = ("tensorflow",)
    saver = TensorFlowSaver()

    def owns(self, state: State) -> bool:
        return any(isinstance(root, tf.__internal__.tracking.Trackable) for root in state)

    def device(self, state: State) -> Device:
        return device.TensorFlowDevice(device.default_device(variables_of(state)), lambda: variables_of(state))

    def devices_in_use(self) -> list[Device]:
        return [self.device([])] if getattr(context.context_safe(), "_initialized", False) else []

    def anatomy(self, state: State) -> Anatomy:
        weights = [
            Weight(variable.name, tuple(variable.shape), device.nbytes(variable), variable.trainable)
            for variable in variables_of(state)
        ]
        modules = [module for root in state if isinstance(root, tf.Module) for module in root.submodules]
        return Anatomy(weights, {id(module): (module.name, type(module).__name__) for module in modules})

    def data(self, source: Any, scan: Scan | None) -> Data | None:
        return from_pipeline(source, scan) if isinstance(source, tf.data.Dataset) else None


FRAMEWORK = TensorFlow()
