"""Steps in where a train step hands its gradients to an optimizer, whoever wrote that step."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import keras

from batchfit._backends.keras import internals
from batchfit._backends.keras.layer_internals import replaced


class Update(NamedTuple):
    """A call of an optimizer that has not been made yet."""

    optimizer: keras.Optimizer
    gradients: Sequence[Any]
    #: On JAX these are values, and the optimizer's own come with them.
    weights: Any
    slots: Any
    make: Callable[[], Any]

    @property
    def unchanged(self) -> Any:
        """What the call returns if it changes nothing."""
        return None if self.slots is None else (self.weights, self.slots)


def outer_optimizers(model: keras.Model) -> list[Any]:
    found = (model.optimizer, *internals.other_optimizers(model))
    return list({id(value): value for value in found if value is not None}.values())


def stand_in_for_apply(intercept: Callable[[Update], Any]) -> tuple[str, Callable[..., Any]]:
    """The name of the method that makes an update, and a function that takes the optimizer and that method first."""

    def stateful(
        optimizer: keras.Optimizer, apply: Callable[..., Any], grads: Any, trainable_variables: Any = None
    ) -> Any:
        return intercept(Update(optimizer, grads, trainable_variables, None, lambda: apply(grads, trainable_variables)))

    def stateless(
        optimizer: keras.Optimizer,
        apply: Callable[..., Any],
        optimizer_variables: Any,
        grads: Any,
        trainable_variables: Any,
    ) -> Any:
        def make() -> Any:
            return apply(optimizer_variables, grads, trainable_variables)

        return intercept(Update(optimizer, grads, trainable_variables, optimizer_variables, make))

    return ("stateless_apply", stateless) if keras.backend.backend() == "jax" else ("apply", stateful)


@contextlib.contextmanager
def intercepted(model: keras.Model, intercept: Callable[[Update], Any]) -> Iterator[None]:
    """A compiled step meets it only as it is traced."""
    name, stand_in = stand_in_for_apply(intercept)
    with contextlib.ExitStack() as stack:
        for optimizer in outer_optimizers(model):
            stack.enter_context(
                replaced(optimizer, name, functools.partial(stand_in, optimizer, getattr(optimizer, name)))
            )
        yield


def wait_for_gradients(model: keras.Model, gradients: Sequence[Any], then: Callable[[], Any] = list) -> None:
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
