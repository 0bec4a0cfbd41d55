"""Looks at a Keras model from outside: the calls of its layers, and the losses and updates of its step."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import keras
import numpy as np

from batchfit._backends.keras import internals, layer_internals, steps, updates
from batchfit._backends.keras.primitives import primitives
from batchfit._data.nodes import Batch
from batchfit._trial.observation import FOLDS, MOST_CALLS, Call, StepSeen, generators_stamp, joined

#: The first loss scale overflows, and without any, small gradients vanish in float16.
_HALF_PRECISION_SCALE = 256


def _folded(tensor: Any) -> Any:
    values = keras.ops.reshape(keras.ops.cast(keras.ops.convert_to_tensor(tensor, sparse=False), "float32"), [-1])
    return keras.ops.sum(keras.ops.reshape(keras.ops.pad(values, [(0, -len(values) % FOLDS)]), [-1, FOLDS]), 0)


def _numbers_in(value: Any) -> list[Any]:
    dense = filter(primitives().is_dense, keras.tree.flatten(value))
    return [tensor for tensor in dense if keras.backend.standardize_dtype(tensor.dtype) != "string"]


def _on_host(vectors: Any) -> Any:
    return joined(map(keras.ops.convert_to_numpy, vectors))


@contextlib.contextmanager
def _eagerly(model: keras.Model) -> Iterator[None]:
    """Runs the block eagerly on one replica, even inside the model's `tf.function`s."""
    with contextlib.ExitStack() as stack:
        if keras.backend.backend() == "tensorflow":
            import tensorflow as tf

            from batchfit._backends.tensorflow.traces import inlining

            stack.enter_context(inlining())
            if model.distribute_strategy.num_replicas_in_sync > 1:
                stack.enter_context(model.distribute_strategy.scope())
                stack.enter_context(tf.distribute.ReplicaContext(model.distribute_strategy, 0))
        elif keras.backend.backend() == "torch":
            import torch

            stack.enter_context(torch.enable_grad())
        yield


def note_calls(model: keras.Model, batch: Batch, trains: bool, calls: list[Call]) -> None:
    """A step that JAX compiles can change nothing but the variables that it is given, and those are saved."""
    if keras.backend.backend() == "jax" and steps.is_jit_compiled(model):
        return

    def noting(name: str, layer: keras.Layer) -> Callable[..., Any]:
        call, epsilon = layer.call, np.finfo("float32" if layer.compute_dtype == "float32" else "float16").eps

        @functools.wraps(call)
        def note(*args: Any, **kwargs: Any) -> Any:
            outputs = call(*args, **kwargs)
            if len(calls) < MOST_CALLS:
                given, made = (_on_host(map(_folded, _numbers_in(value))) for value in ((args, kwargs), outputs))
                calls.append(Call(f"{name} ({type(layer).__name__})", given, made, float(epsilon), generators_stamp()))
            return outputs

        return note

    with _eagerly(model), contextlib.ExitStack() as stack:
        for name, layer in layer_internals.named_layers(model).items():
            stack.enter_context(layer_internals.replaced(layer, "call", noting(name, layer)))
        if internals.has_call(model):
            internals.call(model, keras.utils.unpack_x_y_sample_weight(batch)[0], trains)
        else:
            with _updates_held_back(model, []):
                model.train_step(batch)


@contextlib.contextmanager
def _updates_held_back(model: keras.Model, noted: list[tuple[Any, list[Any]]]) -> Iterator[None]:
    """Holds back the updates of every optimizer, since the step may have one that batchfit has not found."""

    def note(update: updates.Update) -> Any:
        gradient = [_folded(gradient) for gradient in update.gradients if gradient is not None]
        noted.append((internals.parts_of(update.optimizer)[0], gradient))
        return update.unchanged

    name, stand_in = updates.stand_in_for_apply(note)
    with contextlib.ExitStack() as stack:
        stack.enter_context(
            mock.patch.object(keras.Optimizer, name, lambda called, *args: stand_in(called, None, *args))
        )
        stack.enter_context(updates.intercepted(model, note))
        for optimizer in updates.outer_optimizers(model):
            if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
                scaled = functools.partial(keras.ops.multiply, _HALF_PRECISION_SCALE)
                stack.enter_context(layer_internals.replaced(optimizer, "scale_loss", scaled))
        yield


def _losses_noted(losses: list[float]) -> contextlib.AbstractContextManager[object]:
    """Records the losses that TensorFlow differentiates. It sums one that has a value for each row."""
    if keras.backend.backend() != "tensorflow":
        return contextlib.nullcontext()
    import tensorflow as tf

    gradient = tf.GradientTape.gradient

    def noting(tape: Any, target: Any, sources: Any, *args: Any, **kwargs: Any) -> Any:
        if all(isinstance(source, keras.Variable | tf.Variable) for source in tf.nest.flatten(sources)):
            losses.append(sum(float(tf.reduce_sum(tf.cast(term, "float32"))) for term in tf.nest.flatten(target)))
        return gradient(tape, target, sources, *args, **kwargs)

    return mock.patch.object(tf.GradientTape, "gradient", noting)


class Observer:
    def __init__(self, model: keras.Model) -> None:
        self._model = model
        #: Those that the step has called, for each shape of batch that JAX has compiled it for.
        self._optimizers: list[Any] = []
        self._on_jax: Callable[..., Any] = self._step
        if keras.backend.backend() == "jax" and steps.is_jit_compiled(model):
            import jax

            self._on_jax = jax.jit(self._step)

    def _step(self, *arguments: Any) -> tuple[Any, list[list[Any]]]:
        with _updates_held_back(self._model, noted := list[tuple[Any, list[Any]]]()):
            returned = self._model.train_step(*arguments)
        self._optimizers = [optimizer for optimizer, _ in noted]
        return returned, [gradient for _, gradient in noted]

    def step_seen(self, batch: Batch) -> StepSeen:
        model, losses = self._model, list[float]()
        model.reset_metrics()
        if keras.backend.backend() == "jax":
            groups = (model.trainable_variables, model.non_trainable_variables)
            state = tuple([one.value for one in group] for group in (*groups, model.optimizer.variables))
            (logs, state), gradients = self._on_jax((*state, [one.value for one in model.metrics_variables]), batch)
            for variable, value in zip(groups[1], state[1], strict=True):  # so that the next step has other seeds
                variable.assign(value)
        else:
            with _eagerly(model), _losses_noted(losses):
                logs, gradients = self._step(batch)
        logged = [
            float(keras.ops.mean(value)) for name, value in sorted((logs or {}).items()) if "loss" in name.lower()
        ]
        vectors = zip(self._optimizers, map(_on_host, gradients), strict=True)
        return StepSeen(losses or logged, not losses, list(vectors))
