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


def after_all_gradients(update: Callable[[Sequence[Any]], Any], gradients: Sequence[Any], *_: object) -> Any:
    """Left alone, TensorFlow updates the last layers first, and an error would leave the update half made."""
    import tensorflow as tf

    present = [gradient for gradient in gradients if gradient is not None]
    with tf.control_dependencies(tf.nest.flatten(present, expand_composites=True)):
        return update(gradients)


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
