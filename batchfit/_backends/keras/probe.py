"""Rehearses a Keras step on padded and on trimmed rows."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from batchfit._backends.keras import internals, probing
from batchfit._backends.keras.step_functions.base import StepFunction
from batchfit._data.nodes import Batch
from batchfit._data.padding import shapes_of
from batchfit._recovery.parts import Part
from batchfit._recovery.probe import CannotTellError, Probe, tolerance_for
from batchfit._recovery.way import Way
from batchfit._recovery.work import DoesNotAddUpError

_EPSILONS = {"float16": 2**-10, "bfloat16": 2**-7, "float32": 2**-23, "float64": 2**-52}


def as_numpy(value: Any) -> Any:
    return keras.tree.map_structure(lambda leaf: leaf if leaf is None else keras.ops.convert_to_numpy(leaf), value)


class KerasProbe(Probe):
    """`run` is the step on a part, and `kept` the bytes that it keeps of one."""

    def __init__(self, function: StepFunction, run: Callable[[Any], Any], kept: Callable[[Any], float]) -> None:
        super().__init__()
        self._function, self._run, self._kept = function, run, kept
        model = function.model
        self.is_compiled = bool(model.jit_compile or keras.backend.backend() == "tensorflow") and not model.run_eagerly
        self.tolerance = tolerance_for(max(_EPSILONS.get(one.compute_dtype, 0) for one in internals.layers_of(model)))

    @contextlib.contextmanager
    def timing(self, way: Way) -> Iterator[Callable[[Any], None]]:
        with self._function.left_as_it_is():
            yield lambda batch: as_numpy(self._run(batch))

    def bytes_of(self, batch: Batch) -> float:
        return self._kept(batch)


class OutputProbe(KerasProbe):
    def outputs(self, together: Part, pieces: Sequence[Part]) -> tuple[Any, list[Any]]:
        with self._function.left_as_it_is():
            *found, expected = (as_numpy(self._run(part.batch)) for part in (*pieces, together))
        return expected, found


class _Pass(NamedTuple):
    gradients: list[Any]
    #: Their variables, whose counts may show padding before their values do.
    metrics: list[Any]
    logs: list[Any]


class GradientProbe(KerasProbe):
    """Compares the gradients of a step whose parts are known to add up, metrics included."""

    has_gradients, has_outputs = True, False

    def _pass(self, batch: Batch) -> _Pass:
        function = self._function
        with function.left_as_it_is(), probing.for_a_probe(function.model), function.compiled_apart():
            function.reset_metrics()
            logs, gradients, _ = function.without_update(batch, [1.0], counts=False)
            metrics = as_numpy(function.values_of(function.model.metrics_variables))
        gradients = [np.asarray(as_numpy(one), "float64") for one in gradients if one is not None]
        return _Pass(gradients, metrics, keras.tree.flatten(as_numpy(logs)))

    def require_same_gradient(self, padded: Any, trimmed: Sequence[Any]) -> None:
        *others, (of_padded, padded_metrics, logs) = map(self._pass, (*trimmed, padded))
        # An output whose sample weight is 0 here may count the padding of other rows.
        if not (all(map(np.any, of_padded)) and (typical := np.mean(list(map(np.linalg.norm, of_padded)))) < math.inf):
            raise CannotTellError("the row gave some weights no gradient")
        for gradients, metrics, _ in others:
            for expected, found in zip(of_padded, gradients, strict=True):
                if not np.linalg.norm(expected - found) <= self.tolerance * (np.linalg.norm(expected) + typical):
                    raise DoesNotAddUpError("the gradient depends on the padding")
            if not all(
                np.allclose(*pair, self.tolerance**1.5, 0) for pair in zip(padded_metrics, metrics, strict=True)
            ):
                raise DoesNotAddUpError("a metric depends on the padding")
        has_padded_targets = (
            shapes_of(padded[1:]) != shapes_of(trimmed[0][1:]) if isinstance(padded, tuple | list) else True
        )
        if has_padded_targets and any(np.isin(value, (0, 1)).all() for value in logs):
            raise CannotTellError("a metric is 0 or 1 for this row, with its padding or without")
