"""JAX's answers about step functions."""

import sys
from typing import Any

import jax
from jax._src import xla_bridge

from batchfit._backends.framework import Framework, State
from batchfit._backends.jax import optimizers
from batchfit._backends.jax.device import JaxDevice
from batchfit._backends.jax.state import JaxSaver, arrays_in, nnx_variables, value_of
from batchfit._core.errors import InputError
from batchfit._plan.run import OptimizerFacts
from batchfit._trial.device import Device
from batchfit._trial.workload import Anatomy, Weight


def _bytes_of(array: Any) -> int:
    """Random keys have no `nbytes` in older releases."""
    return array.size * array.dtype.itemsize


class Jax(Framework):
    packages = ("jax", "jaxlib", "flax", "optax")
    saver = JaxSaver()

    def owns(self, state: State) -> bool:
        return any(map(arrays_in, state))

    def device(self, state: State) -> Device:
        largest = max(
            (array for root in state for array in arrays_in(root)), key=lambda array: array.size, default=None
        )
        device = jax.local_devices()[0] if largest is None else next(iter(largest.devices()))
        if device.platform == "tpu":
            raise InputError("batchfit does not support TPUs. Set the batch size yourself.")
        return JaxDevice(device)

    def anatomy(self, state: State) -> Anatomy:
        """The weights and optimizer state of flax's objects, which alone say which arrays are weights."""
        weights, optimizer_bytes = [], None
        for root in filter(nnx_variables, state):
            arrays = {path: arrays_in(value_of(variable)) for path, variable in nnx_variables(root).items()}
            if hasattr(root, "tx"):
                optimizer_bytes = (optimizer_bytes or 0) + sum(
                    _bytes_of(array) for group in arrays.values() for array in group
                )
                continue
            for path, variable in nnx_variables(root).items():
                trains = isinstance(variable, sys.modules["flax.nnx"].Param)
                weights += [Weight(path, array.shape, _bytes_of(array), trains) for array in arrays[path]]
        return Anatomy(weights, optimizer_bytes=optimizer_bytes)

    def optimizer_facts(self, optimizer: object) -> OptimizerFacts | None:
        return optimizers.facts(optimizer)

    def scale(self, optimizer: Any, factor: float) -> None:
        raise InputError(f"An optax optimizer cannot be changed. Make it anew, with its rate times {factor:.3g}.")

    def devices_in_use(self) -> list[Device]:
        return [JaxDevice()] if xla_bridge.backends_are_initialized() else []


FRAMEWORK = Jax()
