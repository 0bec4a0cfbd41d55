"""Finds out whether a layer or a loss keeps the rows of a batch apart, by running it on rows that are made up."""

import contextlib
import functools
import itertools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np

from batchfit._backends import registry
from batchfit._backends.keras import internals, layer_internals
from batchfit._backends.keras.primitives import primitives
from batchfit._backends.keras.survey import Call, Spec, runs_foreign_code
from batchfit._backends.keras.terms import Term
from batchfit._trial.oom import drop_tracebacks, poisons_the_device

#: The same kernel on the same row gives the same but for the order of atomic sums. Another shape has other kernels.
_SAME_KERNEL, _OTHER_KERNEL = 1e-5, 2e-2
_PRIMES = (3, 2, 5, 7, 11, 13)
_DROPS = ("Dropout", "DropPath", "StochasticDepth")


def rows_unlike(lengths: Sequence[int | None], most: float = math.inf) -> int:
    """A number of rows that no other axis can be taken for."""
    allowed = [prime for prime in _PRIMES if prime <= most] or [1]
    return next((prime for prime in allowed if all((length or 1) % prime for length in lengths)), allowed[0])


def drops_values(operation: Any) -> bool:
    """Its draws do not depend on the rows, so other masks are as good."""
    return any(word in type(operation).__name__ for word in _DROPS) or hasattr(operation, "recurrent_dropout")


def is_batch_norm(operation: Any) -> bool:
    return isinstance(operation, keras.layers.BatchNormalization)


def _made_up(specs: Sequence[Spec], rows: int, generator: Any) -> list[Any]:
    """Valid as a probability, a mask or an index. The rows differ in their scale too."""

    def array(spec: Spec) -> Any:
        shape = (rows, *spec.shape[1:])
        if "float" not in spec.dtype:
            return generator.integers(2, size=shape)
        return generator.uniform(0.1, 1, shape) * generator.uniform(0.1, 1, (rows, *[1] * (len(shape) - 1)))

    return list(map(array, specs))


def _are_close(first: Sequence[Any], second: Sequence[Any], tolerance: float) -> bool:
    pairs = zip(first, second, strict=True)
    return all(a.shape == b.shape and np.linalg.norm(a - b) <= tolerance * np.linalg.norm(a) for a, b in pairs)


def _is_row_wise(function: Callable[[list[Any]], Sequence[Any]], specs: Sequence[Spec]) -> bool:
    def outputs(arrays: Sequence[Any]) -> list[Any]:
        tensors = [keras.ops.convert_to_tensor(array.astype("float32")) for array in arrays]
        returned = function([keras.ops.cast(tensor, spec.dtype) for tensor, spec in zip(tensors, specs, strict=True)])
        return [keras.ops.convert_to_numpy(keras.ops.cast(output, "float32")) for output in returned]

    generator = np.random.default_rng(0)
    rows, others = _made_up(specs, 2, generator), _made_up(specs, 2, generator)
    together = outputs(rows)
    for kept, order in ((0, 1), (1, -1)):
        among_others = [np.stack([own[kept], other[kept]][::order]) for own, other in zip(rows, others, strict=True)]
        if not _are_close([one[kept] for one in together], [one[kept] for one in outputs(among_others)], _SAME_KERNEL):
            return False
    # In another place, and among fewer.
    return _are_close([one[1:] for one in together], outputs([array[1:] for array in rows]), _OTHER_KERNEL)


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


@contextlib.contextmanager
def _without_dropout_and_batch_norm(call: Call) -> Iterator[None]:
    def in_inference(own: Callable[..., Any]) -> Callable[..., Any]:
        return functools.wraps(own)(lambda *args, **kwargs: own(*args, **kwargs | {"training": False}))

    layers = internals.layers_of(call.operation) if isinstance(call.operation, keras.Layer) else []
    with contextlib.ExitStack() as stack:
        for layer in layers:
            if (drops_values(layer) or is_batch_norm(layer)) and layer._call_has_training_arg:
                stack.enter_context(layer_internals.replaced(layer, "call", in_inference(layer.call)))
        yield


def _has_a_switch(call: Call) -> bool:
    """A counter, or a variable that a callback sets, may open a branch that mixes the rows."""
    variables = call.operation._non_trainable_variables if runs_foreign_code(call.operation) else ()
    return call.counts_calls or any(math.prod(variable.shape) == 1 for variable in variables)


def _revealing(value: Any, generator: Any) -> Any:
    """A weight that starts at zero hides what lies before it."""
    dtype = keras.backend.standardize_dtype(value.dtype)
    if "float" not in dtype or bool(keras.ops.any(keras.ops.not_equal(value, 0))):
        return value
    return keras.ops.cast(generator.uniform(0.01, 0.1, tuple(value.shape)).astype("float32"), dtype)


def keeps_rows_apart(call: Call) -> bool:
    """But for its BatchNorm layers. `call` has the rows along the first axis of each input and output."""
    isolated = call.isolated
    assert isolated
    for inner in call.walk():
        has_other_state = inner.written and not (drops_values(inner.operation) or is_batch_norm(inner.operation))
        if has_other_state or _has_a_switch(inner):
            return False

    def probe() -> bool:
        generator, evaluate = np.random.default_rng(0), primitives().evaluator(isolated.run)
        values = [_revealing(value, generator) for value in isolated.values()]
        with _without_dropout_and_batch_norm(call):
            is_row_wise = _is_row_wise(lambda inputs: evaluate(values, inputs)[: len(call.outputs)], call.inputs)
        return is_row_wise and not isolated.written

    return _unless_it_fails(probe)


def is_of_each_row(term: Term) -> bool:
    """Whether a loss gives each row values of its own. One that counts its batch's positives, say, does not."""
    specs = [Spec(symbol.shape, symbol.dtype) for symbol in keras.tree.flatten(term.arguments) if symbol is not None]

    def values(tensors: Sequence[Any]) -> list[Any]:
        rest = iter(tensors)
        floats = (
            None if leaf is None else keras.ops.cast(next(rest), term.loss.dtype)
            for leaf in keras.tree.flatten(term.arguments)
        )
        return [term.loss.call(*keras.tree.pack_sequence_as(term.arguments, list(floats)))]

    def reduces_over_rows() -> bool:
        """Whether an operation takes the rows, and gives something without them. Made-up values may not show that."""
        rows = rows_unlike(list(itertools.chain.from_iterable(spec.shape[1:] for spec in specs)))
        ops = primitives().ops_of(values, [keras.ops.ones((rows, *spec.shape[1:]), spec.dtype) for spec in specs])
        on_rows = (op for op in ops if any(size and size % rows == 0 for size in op.inputs))
        return any(size is None or size % rows for op in on_rows for size in op.outputs)

    is_kerass = all(map(layer_internals.is_kerass_own, (type(term.loss), getattr(term.loss, "fn", keras.Loss))))
    return _unless_it_fails(
        lambda: (is_kerass or not reduces_over_rows()) and _is_row_wise(primitives().evaluator(values), specs)
    )
