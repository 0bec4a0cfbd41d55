"""Finds out whether a layer, a loss or a metric keeps the rows of a batch apart, on rows that are made up.

Their values show a row that goes by the others. Their operations show one that would only for other content, as under
`x / maximum(1, max(x))`.
"""

import contextlib
import functools
import math
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np

from batchfit._backends import registry
from batchfit._backends.keras import internals, layer_internals
from batchfit._backends.keras.primitives import Op, primitives
from batchfit._backends.keras.survey import Call, Spec, runs_foreign_code
from batchfit._trial.oom import drop_tracebacks, is_oom, poisons_the_device

#: The same kernel on the same row gives the same but for the order of atomic sums. Another shape has other kernels.
_SAME_KERNEL, _OTHER_KERNEL = 1e-5, 2e-2
_DROPS = ("Dropout", "DropPath", "StochasticDepth")
#: Operations that keep the rows' axis, and may yet run along it, or hide others that do.
_OPAQUE = re.compile("cum(sum|prod|max|min|ulative|log)|sort|^cond$|If$|custom_vjp|CustomGradient", re.IGNORECASE)
_BUILT_IN_SCOPE = 0
Function = Callable[[list[Any]], Sequence[Any]]


def drops_values(operation: Any) -> bool:
    """Whether it is a kind of dropout, whose draws do not depend on the rows, so other masks are as good."""
    return any(word in type(operation).__name__ for word in _DROPS) or hasattr(operation, "recurrent_dropout")


def is_batch_norm(operation: Any) -> bool:
    return isinstance(operation, keras.layers.BatchNormalization)


def _made_up(specs: Sequence[Spec], rows: int, seed: int = 0) -> list[Any]:
    """Valid as a probability, a mask or an index. The rows differ in their scale, and texts in their length."""
    generator = np.random.default_rng(seed)

    def array(spec: Spec) -> Any:
        shape, by_row = (rows, *spec.shape[1:]), (rows, *[1] * (len(spec.shape) - 1))
        if spec.dtype == "string":
            return np.broadcast_to(np.reshape(["a " * (rows - row + 2 * seed) for row in range(rows)], by_row), shape)
        if "float" not in spec.dtype:
            return generator.integers(2, size=shape).astype("int32")
        return (generator.uniform(0.1, 1, shape) * generator.uniform(0.1, 1, by_row)).astype("float32")

    return list(map(array, specs))


def _tensors(arrays: Sequence[Any], specs: Sequence[Spec]) -> list[Any]:
    tensors = zip(map(keras.ops.convert_to_tensor, arrays), specs, strict=True)
    return [tensor if spec.dtype == "string" else keras.ops.cast(tensor, spec.dtype) for tensor, spec in tensors]


def _are_close(first: Sequence[Any], second: Sequence[Any], tolerance: float) -> bool:
    pairs = zip(first, second, strict=True)
    return all(a.shape == b.shape and np.linalg.norm(a - b) <= tolerance * np.linalg.norm(a) for a, b in pairs)


def _has_values_of_each_row(function: Function, specs: Sequence[Spec]) -> bool:
    def outputs(arrays: Sequence[Any]) -> list[Any]:
        returned = function(_tensors(arrays, specs))
        return [keras.ops.convert_to_numpy(keras.ops.cast(output, "float32")) for output in returned]

    rows, others = _made_up(specs, 2), _made_up(specs, 2, seed=1)
    together = outputs(rows)
    for kept, order in ((0, 1), (1, -1)):
        among_others = [
            np.stack([column[kept], other[kept]][::order]) for column, other in zip(rows, others, strict=True)
        ]
        if not _are_close([one[kept] for one in together], [one[kept] for one in outputs(among_others)], _SAME_KERNEL):
            return False
    # In another place, and among fewer.
    return _are_close([one[1:] for one in together], outputs([array[1:] for array in rows]), _OTHER_KERNEL)


def _has_operations_of_each_row(function: Function, specs: Sequence[Spec]) -> bool:
    """One that takes something which grows with the rows, and gives nothing that does, has reduced over the batch."""

    def mixes(op: Op, twin: Op) -> bool:
        return op.inputs != twin.inputs and (op.outputs == twin.outputs or bool(_OPAQUE.search(op.name)))

    def ops(rows: int) -> list[Op]:
        every = primitives().ops_of(function, _tensors(_made_up(specs, rows), specs))
        return [op for op in every if op.scope != _BUILT_IN_SCOPE and op.inputs]

    # One row may take a shortcut, so it serves only where three do not fit.
    try:
        other = ops(3)
    except Exception as error:
        if not is_oom(error):
            raise
        other = []
    return not any(mixes(*pair) for pair in zip(ops(2), other or ops(1), strict=True))


def _unless_it_fails(probe: Callable[[], bool]) -> bool:
    callers_error = sys.exception()
    try:
        with registry.random_state_kept():
            return probe()
    except Exception as error:
        if poisons_the_device(error):
            raise
        drop_tracebacks(error, ignoring=callers_error)
        return False


def _is_known(operation: Any) -> bool:
    """One of Keras's layers, which does the same for any content, and holds no other code."""
    layers = internals.layers_of(operation) if isinstance(operation, keras.Layer) else []
    return bool(layers) and not any(runs_foreign_code(layer) or layer_internals.graph_of(layer) for layer in layers)


@contextlib.contextmanager
def for_a_probe(operation: Any) -> Iterator[None]:
    """Turns off dropout and BatchNorm's statistics, and marks the operations of Keras's built-in layers."""

    def changed(layer: keras.Layer, original: Callable[..., Any]) -> Callable[..., Any]:
        is_quiet = (drops_values(layer) or is_batch_norm(layer)) and layer._call_has_training_arg

        def call(*args: Any, **kwargs: Any) -> Any:
            with primitives().scope(_BUILT_IN_SCOPE) if _is_known(layer) else contextlib.nullcontext():
                return original(*args, **kwargs | ({"training": False} if is_quiet else {}))

        return functools.wraps(original)(call)

    with contextlib.ExitStack() as stack:
        for layer in internals.layers_of(operation) if isinstance(operation, keras.Layer) else ():
            stack.enter_context(layer_internals.replaced(layer, "call", changed(layer, layer.call)))
        yield


def _has_a_switch(call: Call) -> bool:
    """A counter, or a variable that a callback sets, may open a branch that mixes the rows."""
    variables = call.operation._non_trainable_variables if runs_foreign_code(call.operation) else ()
    return call.counts_calls or any(math.prod(variable.shape) == 1 for variable in variables)


def _revealing(value: Any, generator: Any) -> Any:
    """A kernel that starts at zero, or a scale that starts near it, hides what lies before it."""
    shape, dtype = tuple(value.shape), keras.backend.standardize_dtype(value.dtype)
    if "float" not in dtype or bool(keras.ops.any(keras.ops.abs(value) > (0 if len(shape) > 1 else _OTHER_KERNEL))):
        return value
    return keras.ops.cast(generator.uniform(0.02, 0.1, shape).astype("float32") / math.prod(shape[:-1]) ** 0.5, dtype)


def keeps_rows_apart(call: Call) -> bool:
    """Whether no row of `call` affects another, BatchNorm aside. Rows lie along each tensor's first axis."""
    isolated = call.isolated
    assert isolated
    for inner in call.walk():
        has_other_state = inner.written and not (drops_values(inner.operation) or is_batch_norm(inner.operation))
        if has_other_state or _has_a_switch(inner):
            return False
    is_known = all(
        isinstance(one.operation, keras.Layer) and not runs_foreign_code(one.operation) for one in call.walk()
    )

    def probe() -> bool:
        generator, evaluate = np.random.default_rng(0), primitives().evaluator(isolated.run)
        values = [_revealing(value, generator) for value in isolated.values()]
        with for_a_probe(call.operation):
            if not _has_values_of_each_row(lambda inputs: evaluate(values, inputs)[: len(call.outputs)], call.inputs):
                return False
            has_moved = bool(isolated.written)
            return not has_moved and (
                is_known or _has_operations_of_each_row(functools.partial(isolated.run, values), call.inputs)
            )

    return _unless_it_fails(probe)


def is_of_each_row(function: Callable[[Any, Any], Any], arguments: Any, is_known: bool) -> bool:
    """Whether a loss or metric treats each row alone. `arguments` describes its targets and predictions."""
    leaves = keras.tree.flatten(arguments)
    specs = [Spec(symbol.shape, symbol.dtype) for symbol in leaves if symbol is not None]

    def values(tensors: Sequence[Any]) -> list[Any]:
        rest = iter(tensors)
        floats = [None if leaf is None else keras.ops.cast(next(rest), "float32") for leaf in leaves]
        return [function(*keras.tree.pack_sequence_as(arguments, floats))]

    return _unless_it_fails(
        lambda: (
            _has_values_of_each_row(primitives().evaluator(values), specs)
            and (is_known or _has_operations_of_each_row(values, specs))
        )
    )
