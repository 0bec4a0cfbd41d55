"""Steps in where a train step hands its gradients to an optimizer, whoever wrote that step."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras

#: Gets the function that makes the update from gradients, the gradients, and what that returns if it changes nothing.
Intercept = Callable[[Callable[[Sequence[Any]], Any], Sequence[Any], Any], Any]


def outer_optimizers(model: Any) -> list[Any]:
    found = (model.optimizer, *vars(model).values())
    return list({id(value): value for value in found if isinstance(value, keras.optimizers.Optimizer)}.values())


@contextlib.contextmanager
def intercepted(optimizers: Sequence[Any], intercept: Intercept) -> Iterator[None]:
    """A compiled step meets it only as it is traced."""
    name, stand_in = ("stateless_apply", _stateless) if keras.backend.backend() == "jax" else ("apply", _stateful)
    for optimizer in optimizers:
        vars(optimizer)[name] = functools.partial(stand_in, getattr(optimizer, name), intercept)
    try:
        yield
    finally:
        for optimizer in optimizers:
            vars(optimizer).pop(name, None)


def _stateful(apply: Callable[..., Any], intercept: Intercept, grads: Any, trainable_variables: Any = None) -> Any:
    return intercept(lambda gradients: apply(gradients, trainable_variables), grads, None)


def _stateless(
    apply: Callable[..., Any], intercept: Intercept, optimizer_variables: Any, grads: Any, trainable_variables: Any
) -> Any:
    unchanged = (trainable_variables, optimizer_variables)
    return intercept(lambda gradients: apply(optimizer_variables, gradients, trainable_variables), grads, unchanged)


def wait_for_gradients(model: Any, gradients: Sequence[Any], then: Callable[[], Any] = list) -> None:
    """Left alone, TensorFlow updates the last layers first, and an error would leave the update half made.

    The writes that follow wait for the gradients and for `then`, since a write waits for earlier reads of its variable.
    To make the update's arithmetic wait would change how TensorFlow rewrites it, and so its rounding.
    """
    import tensorflow as tf

    if tf.executing_eagerly():
        then()
        return
    present = tf.nest.flatten([gradient for gradient in gradients if gradient is not None], expand_composites=True)
    slots = [variable for optimizer in outer_optimizers(model) for variable in optimizer.variables]
    with tf.control_dependencies([factor for gradient in present for factor in _factors(gradient)]):
        ready = tf.group(then())
    with tf.control_dependencies([ready]):
        for variable in (*model.trainable_variables, *slots):
            variable.value.read_value()


def _factors(tensor: Any) -> list[Any]:
    """TensorFlow regroups a gradient's last products with the rate, but only if nothing waits for them."""
    is_product = getattr(getattr(tensor, "op", None), "type", None) == "Mul"
    return [factor for given in tensor.op.inputs for factor in _factors(given)] if is_product else [tensor]


class Sum:
    """Adds a part's gradients to those of the parts before it. The last part makes the update with them."""

    def __init__(self, earlier: Sequence[Any] | None, share: Any, finish: Intercept | None) -> None:
        self.gradients, self._share, self._finish = earlier, share, finish

    def __call__(self, update: Callable[[Sequence[Any]], Any], gradients: Sequence[Any], unchanged: Any) -> Any:
        earlier = self.gradients or [None] * len(gradients)
        sums = [self._added(before, gradient) for before, gradient in zip(earlier, gradients, strict=True)]
        self.gradients = None if self._finish else sums
        return self._finish(update, sums, unchanged) if self._finish else unchanged

    def _added(self, before: Any, gradient: Any) -> Any:
        if gradient is None:
            return before
        share = keras.ops.cast(self._share, gradient.dtype)
        if not hasattr(gradient, "dense_shape"):
            return gradient * share if before is None else before + gradient * share
        # An embedding's gradient on TensorFlow lists the rows that were used, and is clipped as such a list.
        values, indices = gradient.values * share, gradient.indices
        if before is not None:
            values = keras.ops.concatenate([before.values, values])
            indices = keras.ops.concatenate([before.indices, indices])
        return type(gradient)(values, indices, gradient.dense_shape)


def plainly(update: Callable[[Sequence[Any]], Any], gradients: Sequence[Any], *_: object) -> Any:
    return update(gradients)
