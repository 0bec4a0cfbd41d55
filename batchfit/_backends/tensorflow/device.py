"""Budget, synchronising, peak and clean-up for TensorFlow's devices."""

import collections
import contextlib
import ctypes
import dataclasses
import functools
import gc
import os
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.client import pywrap_tf_session
from tensorflow.python.eager import context
from tensorflow.python.framework import op_callbacks

from batchfit._backends.tensorflow import allocations
from batchfit._trial import host_memory
from batchfit._trial.device import Device, Step, Trace, TracedTensor
from batchfit._trial.frames import Layers, place_of_caller
from batchfit._trial.meter import FRAGMENTATION
from batchfit._trial.oom import is_oom
from batchfit._trial.reading import Reading

Variables = Callable[[], Sequence[Any]]
_SMALL_STATE = 1 << 20
#: The bound on a tensor is on its values, and is given as their bytes in half precision.
_HALF_PRECISION_BYTES = 2
_SHARE_THEIR_INPUT = {"ReadVariableOp", "Identity", "Reshape", "ExpandDims", "Squeeze", "StopGradient"}


def _short_name(device: str) -> str:
    spec = tf.DeviceSpec.from_string(device)
    return f"{spec.device_type}:{spec.device_index or 0}"


def nbytes(tensor: Any) -> int:
    return (tensor.shape.num_elements() or 0) * tf.as_dtype(tensor.dtype).size


@functools.cache
def _allocator_limits() -> dict[str, int]:
    """The limit of each device that the runtime has taken. `list_local_devices` would seize every other GPU."""
    context.ensure_initialized()
    listing = pywrap_tfe.TFE_ContextListDevices(context.context()._handle)
    try:
        indices = range(pywrap_tfe.TF_DeviceListCount(listing))
        names = [_short_name(pywrap_tfe.TF_DeviceListName(listing, index)) for index in indices]
        return {names[index]: pywrap_tf_session.TF_DeviceListMemoryBytes(listing, index) for index in indices}
    finally:
        pywrap_tfe.TF_DeleteDeviceList(listing)


class TensorFlowDevice(Device):
    """`updated` lists the variables that a step may write, and `frozen` those that it is not expected to."""

    is_instrumented = True

    def __init__(self, name: str, updated: Variables = list, frozen: Variables = list) -> None:
        self.name = _short_name(name)
        self.on_host = self.name.startswith("CPU")
        self._updated, self._frozen = updated, frozen
        # The GPU's kernels count values in 32 bits, and end the process past that.
        self.largest_tensor = None if self.on_host else _HALF_PRECISION_BYTES * (2**31 - 1)

    def _stats(self) -> dict[str, int] | None:
        try:
            return tf.config.experimental.get_memory_info(self.name)
        except ValueError:  # the plain CPU allocator keeps none
            return None

    def _limit(self) -> int | None:
        if self.on_host:  # what a CPU device reports is a placeholder
            capped = os.environ.get("TF_CPU_BFC_MEM_LIMIT_IN_MB") if self._stats() else None
            return int(capped) << 20 if capped else None
        return _allocator_limits().get(self.name) or None

    def total(self) -> int | None:
        return self._limit() or (host_memory.total() if self.on_host else None)

    def in_use(self) -> int | None:
        return stats["current"] if (stats := self._stats()) else None

    def reset_peak(self) -> None:
        tf.config.experimental.reset_memory_stats(self.name)

    def peak(self) -> int:
        return tf.config.experimental.get_memory_info(self.name)["peak"]

    def held(self) -> int:
        eager = (value for value in gc.get_objects() if type(value) is tf.__internal__.EagerTensor)
        return self.in_use() or sum(nbytes(tensor) for tensor in eager if tensor.dtype.is_numpy_compatible)

    def wait(self, returned: object) -> None:
        tf.test.experimental.sync_devices()

    def measure(self, step: Step) -> Reading | None:
        # With a second reference XLA cannot take a buffer over, so a failure cannot free it.
        protected = [_reference_to(variable) for variable in _components(self._frozen())]
        if (resident := self.in_use()) is None:
            return super().measure(step)
        self.reset_peak()

        def run() -> int:
            self.wait(step())
            return host_memory.high_water_mark()

        seen, after_step = allocations.footprint_of(run, self.name) if self.is_instrumented else (None, run())
        # As it stops, the profiler writes out every program that XLA has compiled in this process.
        overhead = max(0, host_memory.high_water_mark() - after_step)
        del protected
        budget = self._limit()
        counted = self.peak() - resident
        if seen and not seen.touched and counted > _SMALL_STATE:
            raise allocations.NoAllocatorEventsError
        by_step = seen.needed if seen else counted
        slack = FRAGMENTATION + (self._lost(seen, budget - resident) / budget if seen and budget else 0)
        largest = _HALF_PRECISION_BYTES * seen.most_values if seen and self.largest_tensor else 0
        # Independent ops overlap differently from step to step. The 2% was tuned on a CPU.
        reading = Reading(resident + by_step, resident, {}, budget, slack, allocations.BLUR, noise=by_step // 50)
        return dataclasses.replace(reading, overhead=overhead, largest=largest)

    def _lost(self, seen: allocations.Footprint, room: int) -> float:
        return seen.lost_to_one_block(room) if self.run_survives_errors else seen.lost_to_packing(room, self.margin)

    def resident(self) -> int:
        return sum(map(nbytes, [*self._updated(), *self._frozen()]))

    def needs_warm_up(self) -> bool:
        # A GPU tunes its kernels in scratch memory. Without a count, tracing would be taken for the step.
        return not self.on_host or self._stats() is None

    def run(self, step: Step) -> object:
        before = self.in_use()  # with the batch, which is there after a failure too
        try:
            self.wait(returned := step())
        except Exception as error:
            if is_oom(error) and "OOM when allocating" not in str(error):  # so it is XLA's
                self._abandon_freed_buffers(before)
            raise
        return returned

    def _abandon_freed_buffers(self, before: int | None) -> None:
        """XLA takes over the buffers of the variables that it updates, and frees them when it fails.

        The variables still point at them, and the next assignment would free them again and crash. So each
        gets a reference that is never dropped. No memory is lost by it: the allocator has it back already.
        Holding copies throughout would also do, but they would shrink the answer.
        """
        variables = _components(self._updated())
        state, now = sum(map(nbytes, variables)), self.in_use()
        if before and now and state > _SMALL_STATE and before - now < state // 20:
            return  # it failed before it took them
        for variable in variables:
            with contextlib.suppress(tf.errors.OpError):
                tf.raw_ops.DisableCopyOnRead(resource=variable.handle)
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(_reference_to(variable)))

    def trace(self, step: Step, layers: Layers) -> Trace:
        made: list[TracedTensor] = []
        calls: collections.Counter[tuple[str, str]] = collections.Counter()

        def note(operation: str, inputs: Any, attributes: Any, outputs: Any, *_: Any, **__: Any) -> None:
            operation = operation.decode() if isinstance(operation, bytes) else operation
            if operation in _SHARE_THEIR_INPUT:
                return
            place = place_of_caller(layers)
            for output in outputs:
                if output.dtype.is_numpy_compatible and output.shape.rank and output.shape.is_fully_defined():
                    calls[place, operation] += 1
                    key, where = (place, operation, calls[place, operation]), f"{place}, {operation}".removeprefix(", ")
                    made.append(TracedTensor(key, where, tuple(output.shape), output.dtype.size))

        was_eager = tf.config.functions_run_eagerly()
        tf.config.run_functions_eagerly(True)
        op_callbacks.add_op_callback(note)
        try:
            step()
        finally:
            op_callbacks.remove_op_callback(note)
            tf.config.run_functions_eagerly(was_eager)
        caveat = "TensorFlow cannot tell which tensors are alive at the peak, so the largest made are listed"
        return Trace(made, caveat=caveat)


def _reference_to(variable: Any) -> Any:
    """`read_value()` would copy a replica's variable to the first device."""
    return tf.raw_ops.ReadVariableOp(resource=variable.handle, dtype=variable.dtype)


def _components(variables: Sequence[Any]) -> list[Any]:
    return [part for variable in variables for part in getattr(variable, "values", (variable,))]


def default_device(variables: Sequence[Any]) -> str:
    if placed := [part for part in _components(variables) if part.device]:
        return max(placed, key=nbytes).device
    return next((gpu.name for gpu in tf.config.list_logical_devices("GPU")), "/device:CPU:0")
