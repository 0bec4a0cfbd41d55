"""Grappler and XLA overlap unrolled pieces, and merge a second pass with the first. Loops and branches prevent both."""

import functools
import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import tensorflow as tf

from batchfit._backends.keras.primitives import Op, Pure
from batchfit._backends.tensorflow.device import SHARE_THEIR_INPUT, nbytes
from batchfit._backends.tensorflow.traces import inlining

_STATEFUL = re.compile("^(Random|Truncated|Multinomial|Stateful|Rng|Assign|ResourceScatter|Collective|Nccl)|PyFunc$")


def _gradients(function: Pure, values: Sequence[Any], inputs: Sequence[Any], piece: Any, upstream: Any) -> list[Any]:
    """None for an argument that has no part in the outputs: an optimizer leaves such a weight alone."""
    arguments = [*values, *inputs]
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(floats := [argument for argument in arguments if argument.dtype.is_floating])
        outputs = function(values, inputs, piece)
    used = [place for place, output in enumerate(outputs) if output.dtype.is_floating and upstream[place] is not None]
    found = iter(tape.gradient([outputs[place] for place in used], floats, [upstream[place] for place in used]))
    return _dense([next(found) if argument.dtype.is_floating else None for argument in arguments])


def _dense(gradients: Sequence[Any]) -> list[Any]:
    return [None if gradient is None else tf.convert_to_tensor(gradient) for gradient in gradients]


def checkpoint(function: Pure, values: Sequence[Any], inputs: Sequence[Any]) -> list[Any]:
    @tf.custom_gradient
    def recomputed(*arguments: Any) -> tuple[list[Any], Callable[..., list[Any]]]:
        own_values, own_inputs = arguments[: len(values)], arguments[len(values) :]

        def backward(*given: Any) -> list[Any]:
            upstream = _dense(given)
            floats = (gradient for gradient in upstream if gradient is not None and gradient.dtype.is_floating)
            first = sum(tf.cast(tf.reduce_sum(tf.reshape(gradient, [-1])[:1]), "float32") for gradient in floats)
            found: list[Any] = []

            def gradients() -> list[Any]:
                copies = list(map(tf.identity, own_values)), list(map(tf.identity, own_inputs))
                found[:] = _gradients(function, *copies, 0, upstream)
                return [gradient for gradient in found if gradient is not None]

            def zeros() -> list[Any]:
                return [tf.zeros_like(one) for one, own in zip(arguments, found, strict=True) if own is not None]

            present = iter(tf.cond(tf.not_equal(first * first, -1), gradients, zeros, strict=True))  # always true
            return [None if gradient is None else next(present) for gradient in found]

        return function(own_values, own_inputs, 0), backward

    return tf.nest.flatten(recomputed(*values, *inputs))


def checkpoint_by_rows(function: Pure, values: Sequence[Any], inputs: Sequence[Any], rows: int) -> list[Any]:
    own = tf.shape(inputs[0])[0]
    pieces = tf.maximum(1, (own + rows - 1) // rows)
    size, static_rows = (own + pieces - 1) // pieces, inputs[0].shape[0]

    def piece_of(tensors: Sequence[Any], piece: Any) -> list[Any]:
        """The last piece is filled up with rows that have been there, whose outputs are dropped."""
        places = (piece * size + tf.range(size)) % tf.maximum(1, own)
        return [None if tensor is None else tf.gather(tensor, places) for tensor in tensors]

    def loop(body: Callable[[Any], tuple[list[Any], list[Any]]]) -> tuple[list[Any], list[Any]]:
        """`body` gives tensors to add up and tensors to join, some of which may be None."""
        if not tf.executing_eagerly():
            body = tf.function(functools.partial(body), [tf.TensorSpec((), "int32")], autograph=False)
        sums, joined = body(0) if tf.executing_eagerly() else body.get_concrete_function().structured_outputs  # type: ignore[attr-defined]

        def step(piece: Any, totals: list[Any], arrays: list[Any]) -> tuple[Any, list[Any], list[Any]]:
            more, own_rows = ([one for one in group if one is not None] for group in body(piece))
            totals = [
                tf.ensure_shape(total + one, total.shape) for total, one in zip(totals, more, strict=True)
            ]
            return piece + 1, totals, [array.write(piece, one) for array, one in zip(arrays, own_rows, strict=True)]

        totals = [tf.zeros_like(value) for value, one in zip(values, sums, strict=False) if one is not None]
        arrays = [tf.TensorArray(one.dtype, pieces, element_shape=one.shape) for one in joined if one is not None]
        start = tf.constant(0), totals, arrays
        _, totals, arrays = tf.while_loop(lambda piece, *_: piece < pieces, step, start, parallel_iterations=1)
        whole = []
        for stack, one in zip((array.stack() for array in arrays), (one for one in joined if one is not None), strict=True):
            flat = tf.reshape(stack, tf.concat([[pieces * size], tf.shape(stack)[2:]], 0))[:own]
            whole.append(tf.ensure_shape(flat, [static_rows, *one.shape[1:]]))
        return _filled(sums, totals), _filled(joined, whole)

    @tf.custom_gradient
    def recomputed(*arguments: Any) -> tuple[list[Any], Callable[..., list[Any]]]:
        own_values, own_inputs = arguments[: len(values)], arguments[len(values) :]

        def backward(*given: Any) -> list[Any]:
            upstream = [one if one is not None and one.dtype.is_floating else None for one in _dense(given)]

            def body(piece: Any) -> tuple[list[Any], list[Any]]:
                is_new = piece * size + tf.range(size) < own
                once = [
                    None if one is None else tf.where(tf.reshape(is_new, [-1] + [1] * (one.shape.rank - 1)), one, 0)
                    for one in piece_of(upstream, piece)
                ]
                found = _gradients(function, list(map(tf.identity, own_values)), piece_of(own_inputs, piece), piece, once)
                return found[: len(values)], found[len(values) :]

            of_values, of_inputs = loop(body)
            return [*of_values, *of_inputs]

        return loop(lambda piece: ([], function(own_values, piece_of(own_inputs, piece), piece)))[1], backward

    return tf.nest.flatten(recomputed(*values, *inputs))


def _filled(pattern: Sequence[Any], tensors: Sequence[Any]) -> list[Any]:
    rest = iter(tensors)
    return [None if one is None else next(rest) for one in pattern]


def is_dense(value: Any) -> bool:
    return isinstance(value, tf.Tensor) and value.dtype != tf.string and value.shape.rank is not None


def scope(number: int) -> AbstractContextManager[object]:
    return tf.name_scope(f"batchfit{number}_")


def ops_of(function: Callable[..., object], *arguments: Any) -> list[Op]:
    def traced(*given: Any) -> None:
        with inlining():
            function(*given)

    def sizes(tensors: Sequence[Any]) -> list[int | None]:
        return [tensor.shape.num_elements() for tensor in tensors]

    ops = []
    graph = tf.function(functools.partial(traced), autograph=False).get_concrete_function(*arguments).graph
    for op in graph.get_operations():
        if not op.name.startswith("gradient") and op.type not in ("Shape", "Size", "Rank", "Const"):
            scopes = re.findall(r"batchfit(\d+)_", op.name)
            arrays = (output for output in op.outputs if output.dtype.is_numpy_compatible)
            size = 0 if op.type in SHARE_THEIR_INPUT else sum(map(nbytes, arrays))
            place = int(scopes[-1]) if scopes else None
            ops.append(Op(place, sizes(op.inputs), sizes(op.outputs), size, bool(_STATEFUL.search(op.type))))
    return ops


def evaluator(function: Callable[..., Any]) -> Callable[..., Any]:
    def evaluate(*arguments: Any) -> Any:
        with inlining():
            return function(*arguments)

    return evaluate
