"""The terms of a compiled loss, as Keras reduces them: what each one divides by."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any
from unittest import mock

import keras

from batchfit._backends.keras.layer_internals import loss_module


@dataclasses.dataclass
class Term:
    loss: Any
    #: The shapes and types of its targets and predictions.
    arguments: Any
    shape: tuple[int | None, ...] = ()
    reduction: str | None = None
    #: What a mean divides by, where a mask or weights decide that. Otherwise it follows the rows.
    count: Any = None


@contextlib.contextmanager
def terms_noted(terms: list[Term]) -> Iterator[None]:
    call, reduce = keras.Loss.__call__, loss_module.reduce_weighted_values
    running: list[Term] = []

    def noting_call(loss: Any, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        running.append(Term(loss, keras.tree.map_structure(_symbol_of, (y_true, y_pred))))
        try:
            return call(loss, y_true, y_pred, sample_weight)
        finally:
            terms.append(running.pop())

    def noting_reduce(values: Any, sample_weight: Any = None, mask: Any = None, **how: Any) -> Any:
        if running:
            term = running[-1]
            term.shape, term.reduction = tuple(values.shape), how["reduction"]
            term.count = _count(sample_weight, mask, how["reduction"])
        return reduce(values, sample_weight, mask, **how)

    reducing = mock.patch.object(loss_module, "reduce_weighted_values", noting_reduce)
    with mock.patch.object(keras.Loss, "__call__", noting_call), reducing:
        yield


def _symbol_of(tensor: Any) -> Any:
    return (
        None
        if tensor is None
        else keras.KerasTensor(tuple(tensor.shape), keras.backend.standardize_dtype(tensor.dtype))
    )


def _count(weights: Any, mask: Any, reduction: str) -> Any:
    if reduction == "sum":
        return None
    counted = (
        loss_module.apply_mask(weights, mask, "float32", reduction) if reduction == "mean_with_sample_weight" else mask
    )
    return None if counted is None else keras.ops.stop_gradient(keras.ops.sum(keras.ops.cast(counted, "float32")))
