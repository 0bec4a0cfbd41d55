"""One train or test step of a compiled model, on each backend, as `fit` would compile it.

The model's own `train_function` is left alone, so the run that follows traces only its own shapes.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from batchfit._backends.keras import internals, updates
from batchfit._backends.keras.isolation import SMALL_BYTES
from batchfit._backends.keras.state import variables_in
from batchfit._core.errors import InputError
from batchfit._data import array_ops, nodes
from batchfit._data.nodes import Batch
from batchfit._data.scan import is_text
from batchfit._trial.device import Device, Step


def is_jit_compiled(model: keras.Model) -> bool:
    """Whether the step is compiled by XLA, or on torch by `torch.compile`."""
    return bool(model.jit_compile and not model.run_eagerly)


def device_of(state: Sequence[Any], ballast: Callable[[], Sequence[Any]] = list) -> Device:
    def variables() -> list[Any]:
        return list({id(variable): variable for root in state for variable in variables_in(root)}.values())

    if keras.backend.backend() == "jax":
        from batchfit._backends.jax.framework import Jax

        return Jax().device([[variable.value for variable in variables()]])
    if keras.backend.backend() == "torch":
        from batchfit._backends.torch.devices import device_for

        return device_for(
            keras.ops.zeros(()).device, lambda: [*(variable.value for variable in variables()), *ballast()]
        )
    from batchfit._backends.tensorflow.device import TensorFlowDevice, default_device
    from batchfit._backends.tensorflow.framework import variables_of

    def values(frozen: bool) -> list[Any]:
        layers = [root for root in state if isinstance(root, keras.Layer)]
        untrained = [variable for layer in layers for variable in layer.non_trainable_variables]
        idle = {id(variable) for variable in untrained if internals.variable_bytes(variable) > SMALL_BYTES}
        plain = [] if frozen else variables_of([root for root in state if not variables_in(root)])
        return [variable.value for variable in variables() if (id(variable) in idle) is frozen] + plain

    return TensorFlowDevice(default_device(values(False)), lambda: values(False), lambda: values(True))


class Backend:
    replicas = 1
    #: A batch whose rows cannot be shared out evenly is an error.
    needs_even_batches = False
    order_varies = False
    #: A train step that fails has used up the weights, unless there is room to protect them.
    dies_of_errors = False
    #: It could update some weights before all gradients are there, and is kept from it.
    waits_for_gradients = False
    #: Set where the run will survive errors, and its trials must be like it.
    recovers = False

    def __init__(self, model: keras.Model) -> None:
        self.model = model
        self.keep_compiled(2)

    def _step_method(self, kind: str) -> Callable[..., Any]:
        step = getattr(self.model, f"{kind}_step")
        if not (kind == "train" and self.recovers and self.waits_for_gradients):
            return step

        def after_all_gradients(update: updates.Update) -> Any:
            updates.wait_for_gradients(self.model, update.gradients)
            return update.make()

        def waiting_step(batch: Batch) -> Any:
            with updates.intercepted(self.model, after_all_gradients):
                return step(batch)

        return waiting_step

    def keep_compiled(self, count: int | None) -> None:
        """Each compiled step holds memory, so few are kept unless sizes are to take turns."""
        self._runner = functools.lru_cache(maxsize=count)(lambda kind, _size: self._compile(kind))

    def extra_batches(self) -> int:
        """Batches that `fit` keeps on the device beside the one that it trains on."""
        return 0

    def copied_bytes(self, arrays: Any) -> list[int]:
        """The size of each copy that `fit` makes on the device, when it is given these whole arrays."""
        return []

    def tensors(self, rows: Any) -> Any:
        def convert(leaf: Any) -> Any:
            if not isinstance(leaf, np.ndarray):
                return leaf
            return self._tensor(leaf.astype(keras.config.floatx()) if leaf.dtype == np.float64 else leaf)

        return nodes.map_leaves(convert, rows)

    def _tensor(self, array: Any) -> Any:
        return keras.ops.convert_to_tensor(array)

    def step(self, kind: str, rows: Any, size: int, static: bool) -> Step:
        """`kind` is "train", "test" or "predict". `static`: every batch of the run has one size."""
        batch, *others = (self.placed(rows) for _ in range(1 + self.extra_batches()))
        run = self._runner(kind, size if static else None)

        def step() -> Any:
            try:
                return (run(batch), others)[0]
            except (ValueError, TypeError):
                self.forget_steps()  # a function whose trace has failed may no longer make the optimizer's slots
                raise

        return step

    def placed(self, rows: Any) -> Any:
        """A batch from the host, as a step gets it."""
        return self.tensors(rows)

    def forget_steps(self) -> None:
        self._runner.cache_clear()

    def _compile(self, kind: str) -> Callable[[Any], Any]:
        raise NotImplementedError


class TensorFlowBackend(Backend):
    def __init__(self, model: keras.Model) -> None:
        import tensorflow as tf

        from batchfit._backends.tensorflow.traces import FirstTraces

        super().__init__(model)
        self._inner_traces = FirstTraces()
        self._tf, self._strategy = tf, model.distribute_strategy
        self.replicas = self._strategy.num_replicas_in_sync
        # Grappler sorts independent ops differently for each trace. XLA makes a schedule of its own.
        self.order_varies = not (model.jit_compile or model.run_eagerly)
        self.dies_of_errors = is_jit_compiled(model)
        self.waits_for_gradients = not self.dies_of_errors
        if not type(self._strategy).__name__.startswith(("_Default", "Mirrored", "OneDevice")):
            raise InputError(
                f"batchfit does not support {type(self._strategy).__name__}: a worker that runs out of memory would "
                "leave the others waiting. Search on one machine, and pass that size to the distributed run."
            )

    def copied_bytes(self, arrays: Any) -> list[int]:
        def nbytes(array: Any) -> int:
            one_row = self.tensors(array_ops.as_numpy(array_ops.take(array, np.arange(1))))
            return one_row.shape.num_elements() * one_row.dtype.size * array.shape[0]

        # Tensors are there already, sparse matrices take little, and text stays on the host.
        dense = (leaf for leaf in nodes.leaves(arrays) if nodes.is_array(leaf) and hasattr(leaf, "__array__"))
        return [nbytes(array) for array in dense if not (self._tf.is_tensor(array) or is_text(array))]

    def _tensor(self, array: Any) -> Any:
        return self._tf.constant(array)

    def placed(self, rows: Any) -> Any:
        place = functools.partial(self.tensors, keras.tree.lists_to_tuples(rows))
        if self.replicas == 1:
            return place()
        return self._strategy.experimental_distribute_values_from_function(lambda _: place())

    def forget_steps(self) -> None:
        super().forget_steps()
        self._inner_traces.forget()

    def _compile(self, kind: str) -> Callable[[Any], Any]:
        step = self._step_method(kind)

        @self._tf.autograph.experimental.do_not_convert
        def run(batch: Batch) -> Any:
            with self._inner_traces.noted():
                return self._strategy.run(step, args=(batch,))

        if self.model.run_eagerly:
            return run
        # TensorFlow counts traces by code object, and warns from the fifth on. A partial is counted by itself.
        return self._tf.function(functools.partial(run), jit_compile=self.model.jit_compile, reduce_retracing=True)


class TorchBackend(Backend):
    def extra_batches(self) -> int:
        return self.model.steps_per_execution - 1

    def _tensor(self, array: Any) -> Any:
        return keras.ops.copy(super()._tensor(array))  # on a CPU it would share NumPy's memory, and not be counted

    def _compile(self, kind: str) -> Callable[[Any], Any]:
        import torch

        step = self._step_method(kind)
        if is_jit_compiled(self.model):
            step = torch.compile(step)

        def run(batch: Batch) -> Any:
            self.model.train(kind == "train")
            with torch.set_grad_enabled(kind == "train"):
                return step(batch)

        return run


class JaxBackend(Backend):
    def __init__(self, model: keras.Model) -> None:
        super().__init__(model)
        self.dies_of_errors = is_jit_compiled(model)

    def extra_batches(self) -> int:
        import jax

        ahead = 1 if jax.default_backend() == "cpu" else 2
        return ahead * self.model.steps_per_execution - 1

    def step(self, kind: str, rows: Any, size: int, static: bool) -> Step:
        # Each size is compiled anyway, and one function for all would keep every program alive.
        return super().step(kind, rows, size, static=True)

    def _compile(self, kind: str) -> Callable[[Any], Any]:
        import jax

        model, step = self.model, self._step_method(kind)
        internals.record_shardings(model)
        if is_jit_compiled(model):
            step = jax.jit(
                lambda *arguments, step=step: step(*arguments), donate_argnums=() if kind == "predict" else 0
            )

        def run(batch: Batch) -> Any:
            groups = [model.trainable_variables, model.non_trainable_variables]
            groups += [model.optimizer.variables] if kind == "train" else []
            groups += [model.metrics_variables] if kind != "predict" else []
            logs, state = step(tuple([variable.value for variable in group] for group in groups), batch)
            for group, values in zip(groups, state if kind != "predict" else (), strict=False):
                for variable, value in zip(group, values, strict=True):
                    variable.assign(value)
            return logs

        return run


class DataParallelBackend(JaxBackend):
    """Sizes are those of one device, and each device gets the same rows."""

    needs_even_batches = True

    def __init__(self, model: keras.Model, distribution: Any) -> None:
        import jax

        super().__init__(model)
        if jax.process_count() > 1:
            raise InputError(
                "batchfit does not support DataParallel over several processes: one that runs out of memory would "
                "leave the others waiting. Search on one machine, and pass that size to the distributed run."
            )
        self._distribution, self.replicas = distribution, internals.devices_of_a_batch()

    def _tensor(self, array: Any) -> Any:
        rows = np.concatenate([array] * self.replicas)
        return keras.distribution.distribute_tensor(rows, self._distribution.get_data_layout(rows.shape))


_BACKENDS = {"tensorflow": TensorFlowBackend, "torch": TorchBackend, "jax": JaxBackend}


def backend_for(model: keras.Model) -> Backend:
    if (name := keras.backend.backend()) not in _BACKENDS:
        raise InputError(f"Keras's {name} backend cannot train. Use one of {', '.join(_BACKENDS)}.")
    if (distribution := keras.distribution.distribution()) is None:
        return _BACKENDS[name](model)
    if name != "jax" or not isinstance(distribution, keras.distribution.DataParallel):
        raise InputError(
            f"batchfit does not support keras.distribution's {type(distribution).__name__} on {name}, only its "
            "DataParallel on jax. Set the batch size yourself."
        )
    return DataParallelBackend(model, distribution)


def has_ranks() -> bool:
    torch = sys.modules.get("torch") if keras.backend.backend() == "torch" else None
    return torch is not None and torch.distributed.is_available() and torch.distributed.is_initialized()


def has_custom_function(model: keras.Model, kind: str) -> bool:
    return getattr(type(model), f"make_{kind}_function") is not getattr(keras.Model, f"make_{kind}_function")


def can_recover(model: keras.Model) -> bool:
    """Replicas and ranks that did not fail would have gone on without the one that did."""
    strategy = getattr(model, "_distribute_strategy", None)
    return not has_ranks() and (strategy is None or strategy.num_replicas_in_sync == 1)


def can_evaluate_in_parts(model: keras.Model) -> bool:
    """Whether each call of the model's functions takes one batch, in one process and on one device."""
    has_strategy = getattr(model, "_distribute_strategy", None) is not None
    is_distributed = has_ranks() or has_strategy or keras.distribution.distribution() is not None
    # On JAX the model's functions use up their state, so its steps are called past them.
    is_passed = keras.backend.backend() == "jax" and any(
        has_custom_function(model, kind) for kind in ("test", "predict")
    )
    is_plain = model.steps_per_execution == 1 and not (is_distributed or is_passed)
    return is_plain and keras.backend.backend() in _BACKENDS
