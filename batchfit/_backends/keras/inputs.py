"""Notes the shapes that layers are called with, while a step runs or is traced."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import keras

from batchfit._trial.workload import LayerInputs


@contextlib.contextmanager
def noted_in(seen: LayerInputs) -> Iterator[None]:
    """Keras has no hook for this on every backend."""
    plain = keras.Layer.__call__

    @functools.wraps(plain)
    def call(layer: keras.Layer, *args: Any, **kwargs: Any) -> Any:
        is_floating = args and keras.ops.is_tensor(args[0]) and "float" in str(args[0].dtype)
        if is_floating and layer._trainable_variables and getattr(args[0].shape, "rank", 1) is not None:
            seen[id(layer), tuple(args[0].shape)] = 1  # a step may be traced twice, so calls cannot be counted
        return plain(layer, *args, **kwargs)

    keras.Layer.__call__ = call
    try:
        yield
    finally:
        keras.Layer.__call__ = plain
