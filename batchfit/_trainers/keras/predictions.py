"""`predict` keeps the outputs of all batches on the device, and joins them there. Large ones are moved to the host."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from batchfit._backends.keras.primitives import primitives
from batchfit._backends.keras.survey import Spec
from batchfit._core.units import format_bytes
from batchfit._trainers.keras import internals
from batchfit._trial.oom import is_oom

#: Less is not worth waiting for the device.
_LARGE_BYTES = 16 << 20


class _OnHost(np.ndarray):
    def numpy(self) -> Any:
        """TensorFlow's `predict` ends with this call."""
        return np.asarray(self)


def _on_host(array: Any) -> Any:
    return array.view(_OnHost) if keras.backend.backend() == "tensorflow" else array


def _columns(outputs: Any) -> Iterator[list[Any]]:
    """For each output of the model, the list of what the batches gave."""
    items = list(outputs.values()) if isinstance(outputs, dict) else outputs or ()
    if items and keras.tree.is_nested(items[0]):
        for item in items:
            yield from _columns(item)
    elif items and (isinstance(items[0], np.ndarray) or primitives().is_dense(items[0])):
        yield outputs


class Predictions:
    """Moves the outputs of one running `predict` off the device as they pile up."""

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._counted = self._moved = self._nbytes = 0

    def move_to_host(self) -> None:
        columns = list(_columns(internals.predictions_so_far(self._model)))
        self._nbytes += sum(Spec.of(output).nbytes for column in columns for output in column[self._counted :])
        self._counted = len(columns[0]) if columns else 0
        if self._nbytes < _LARGE_BYTES:
            return
        for column in columns:
            for place in range(self._moved, len(column)):
                column[place] = _on_host(keras.ops.convert_to_numpy(column[place]))
        self._moved = self._counted

    def join(self) -> None:
        """Keras joins outputs of uneven shapes in its own way."""
        for column in _columns(internals.predictions_so_far(self._model)) if self._moved else ():
            if len({output.shape[1:] for output in column}) == 1 and column[0].ndim:
                column[:] = [_on_host(np.concatenate(column))]

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self._nbytes >= _LARGE_BYTES and is_oom(error):
                error.add_note(
                    f"batchfit: predict keeps the outputs of all batches, {format_bytes(self._nbytes)} so far, and "
                    "joining them takes as much again. batchfit.map_batches yields them one by one, and keeps none."
                )
            raise
