"""Takes back the traces that trials cause in a model's own `tf.function`s. This uses their private parts.

A trace holds the optimizer's slots, rate and accumulation as the trials had them, and the run must have its own.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import tensorflow as tf
from tensorflow.python.framework.ops import gradient_registry

_Function: Any = type(tf.function(lambda: None))


class FirstTraces:
    def __init__(self) -> None:
        self._untraced: list[tuple[Any, dict[str, Any]]] = []

    @contextlib.contextmanager
    def noted(self) -> Iterator[None]:
        initialize = _Function._initialize

        def note(function: Any, *arguments: Any, **keywords: Any) -> Any:
            self._untraced.append((function, dict(vars(function))))
            return initialize(function, *arguments, **keywords)

        with mock.patch.object(_Function, "_initialize", note):
            yield

    def forget(self) -> None:
        while self._untraced:
            function, attributes = self._untraced.pop()
            vars(function).update(attributes)
            function._function_cache.clear()


@contextlib.contextmanager
def inlining() -> Iterator[None]:
    """A model's own `tf.function`s run their Python, so they neither use their traces nor keep one of ours."""
    was_eager = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(True)
    try:
        yield
    finally:
        tf.config.run_functions_eagerly(was_eager)


def trace_at(rows: int | None, function: Callable[[Any], object], inputs: Any) -> None:
    """Traces `function` on such inputs with that many rows. This makes its variables, and runs nothing."""

    def spec_of(tensor: Any) -> Any:
        is_batch = rows and isinstance(tensor, tf.Tensor) and tensor.shape.rank
        return tf.TensorSpec([rows, *tensor.shape[1:]], tensor.dtype) if is_batch else tensor

    def traced(given: Any) -> None:
        with inlining():
            function(given)

    tf.function(functools.partial(traced), autograph=False).get_concrete_function(
        tf.nest.map_structure(spec_of, inputs)
    )


@contextlib.contextmanager
def forgetting_custom_gradients() -> Iterator[None]:
    """Drops a trace's custom gradients. TensorFlow would keep them, and with them the graph and the model."""
    earlier = set(gradient_registry.list())
    try:
        yield
    finally:
        for name in set(gradient_registry.list()) - earlier:
            if name.startswith("CustomGradient-"):
                del gradient_registry._registry[name]
