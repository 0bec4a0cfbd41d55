"""JAX's answers about step functions."""

from jax._src import xla_bridge

from batchfit._backends.framework import Framework, State
from batchfit._backends.jax.device import JaxDevice
from batchfit._backends.jax.state import JaxSaver, arrays_in
from batchfit._trial.device import Device


class Jax(Framework):
    packages = ("jax", "jaxlib", "flax", "optax")
    saver = JaxSaver()

    def owns(self, state: State) -> bool:
        return any(map(arrays_in, state))

    def device(self, state: State) -> Device:
        largest = max(
            (array for root in state for array in arrays_in(root)), key=lambda array: array.size, default=None
        )
        return JaxDevice(None if largest is None else next(iter(largest.devices())))

    def devices_in_use(self) -> list[Device]:
        return [JaxDevice()] if xla_bridge.backends_are_initialized() else []


FRAMEWORK = Jax()
