"""Grappler and XLA overlap unrolled pieces, and merge a second pass with the first. Loops and branches prevent both."""

import functools
import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import tensorflow as tf

from batchfit._backends.keras.primitives import Op, Pure
from batchfit._backends.tensorflow.device import nbytes
from batchfit._backends.tensorflow.traces import inlining

_READ_NO_VALUES = ("Shape", "ShapeN", "Size", "Rank", "Const")
_STATEFUL = re.compile(
    "^(Random|Truncated|Multinomial|Stateful[^P]|Rng|Assign|ResourceScatter|Collective|Nccl)|PyFunc$"
)


def _present(tensors: Sequence[Any]) -> list[Any]:
    return [tensor for tensor in tensors if tensor is not None]


def _filled(pattern: Sequence[Any], present: Sequence[Any]) -> list[Any]:
    rest = iter(present)
    return [None if one is None else next(rest) for one in pattern]


def _dense(gradients: Sequence[Any]) -> list[Any]:
    return [tf.convert_to_tensor(one) if one is not None and one.dtype.is_floating else None for one in gradients]


def _gradients(function: Pure, values: Sequence[Any], inputs: Sequence[Any], piece: Any, upstream: Any) -> list[Any]:
    """None for an argument that has no part in the outputs: an optimizer leaves such a weight alone."""
    values, inputs = list(map(tf.identity, values)), list(map(tf.identity, inputs))
    floats = [argument if argument.dtype.is_floating else None for argument in (*values, *inputs)]
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(_present(floats))
        outputs = function(values, inputs, piece)
    used = [output for output, gradient in zip(outputs, upstream, strict=True) if gradient is not None]
    return _dense(_filled(floats, tape.gradient(used, _present(floats), _present(upstream))))


def _with_gradient(
    forward: Callable[..., list[Any]], backward: Callable[..., list[Any]], values: Sequence[Any], inputs: Sequence[Any]
) -> list[Any]:
    @tf.custom_gradient
    def recomputed(*arguments: Any) -> tuple[list[Any], Callable[..., list[Any]]]:
        grouped = arguments[: len(values)], arguments[len(values) :]
        return forward(*grouped), lambda *upstream: backward(*grouped, _dense(upstream))

    return tf.nest.flatten(recomputed(*values, *inputs))


def checkpoint(function: Pure, values: Sequence[Any], inputs: Sequence[Any]) -> list[Any]:
    def backward(values: Sequence[Any], inputs: Sequence[Any], upstream: Sequence[Any]) -> list[Any]:
        found: list[Any] = []

        def gradients() -> list[Any]:
            found[:] = _gradients(function, values, inputs, 0, upstream)
            # Otherwise the block before it would start, while this one's activations wait for the weights' gradients.
            return tf.tuple(_present(found)) if _present(found) else []

        def zeros() -> list[Any]:
            pairs = zip((*values, *inputs), found, strict=True)
            return [tf.zeros_like(argument) for argument, gradient in pairs if gradient is not None]

        first = sum(tf.cast(tf.reduce_sum(tf.reshape(one, [-1])[:1]), "float32") for one in _present(upstream))
        present = tf.cond(tf.not_equal(first * first, -1), gradients, zeros)  # always true, which no compiler can know
        return _filled(found, tf.nest.flatten(present))

    return _with_gradient(lambda values, inputs: function(values, inputs, 0), backward, values, inputs)


class _Pieces:
    """All have one size. The last is filled up with rows that have been there, and these count for nothing."""

    def __init__(self, first_input: Any, most_rows: int) -> None:
        self._rows, self._static_rows = tf.shape(first_input)[0], first_input.shape[0]
        self._count = tf.maximum(1, (self._rows + most_rows - 1) // most_rows)
        self._size = (self._rows + self._count - 1) // self._count

    def of(self, tensor: Any, piece: Any) -> Any:
        return tf.gather(tensor, (piece * self._size + tf.range(self._size)) % tf.maximum(1, self._rows))

    def without_repeats(self, tensor: Any, piece: Any) -> Any:
        piece_rows, is_new = self.of(tensor, piece), piece * self._size + tf.range(self._size) < self._rows
        return tf.where(
            tf.reshape(is_new, [-1] + [1] * (piece_rows.shape.rank - 1)), piece_rows, tf.zeros((), piece_rows.dtype)
        )

    def loop(self, body: Callable[[Any], list[Any]], summed_like: Sequence[Any]) -> list[Any]:
        """The first of what `body` gives for each piece are added up, and the others are joined. Some may be None."""
        if tf.executing_eagerly():
            pattern = body(0)
        else:
            body = tf.function(functools.partial(body), autograph=False).get_concrete_function(
                tf.TensorSpec((), "int32")
            )
            pattern = body.structured_outputs  # type: ignore[attr-defined]
        totals = [tf.zeros_like(like) for like, one in zip(summed_like, pattern, strict=False) if one is not None]
        joined = _present(pattern[len(summed_like) :])

        def step(piece: Any, totals: list[Any], stacks: list[Any]) -> tuple[Any, list[Any], list[Any]]:
            of_piece = _present(body(piece))
            sums = [tf.ensure_shape(total + one, total.shape) for total, one in zip(totals, of_piece, strict=False)]
            return (
                piece + 1,
                sums,
                [stack.write(piece, one) for stack, one in zip(stacks, of_piece[len(sums) :], strict=True)],
            )

        stacks = [tf.TensorArray(one.dtype, self._count, element_shape=one.shape) for one in joined]
        start = tf.constant(0), totals, stacks
        limits = {"parallel_iterations": 1, "maximum_iterations": self._count}  # XLA needs it for a second derivative
        _, totals, stacks = tf.while_loop(lambda piece, *_: piece < self._count, step, start, **limits)
        return _filled(pattern, [*totals, *map(self._joined, (stack.stack() for stack in stacks), joined)])

    def _joined(self, stack: Any, piece: Any) -> Any:
        rows = tf.reshape(stack, tf.concat([[self._count * self._size], tf.shape(stack)[2:]], 0))[: self._rows]
        return tf.ensure_shape(rows, [self._static_rows, *piece.shape[1:]])


def checkpoint_by_rows(function: Pure, values: Sequence[Any], inputs: Sequence[Any], rows: int) -> list[Any]:
    pieces = _Pieces(inputs[0], rows)

    def forward(values: Sequence[Any], inputs: Sequence[Any]) -> list[Any]:
        return pieces.loop(lambda piece: function(values, [pieces.of(one, piece) for one in inputs], piece), ())

    def backward(values: Sequence[Any], inputs: Sequence[Any], upstream: Sequence[Any]) -> list[Any]:
        def of_piece(piece: Any) -> list[Any]:
            piece_upstream = _filled(upstream, [pieces.without_repeats(one, piece) for one in _present(upstream)])
            return _gradients(function, values, [pieces.of(one, piece) for one in inputs], piece, piece_upstream)

        return pieces.loop(of_piece, values)

    return _with_gradient(forward, backward, values, inputs)


def is_dense(value: Any) -> bool:
    return isinstance(value, tf.Tensor) and value.shape.rank is not None


def scope(number: int) -> AbstractContextManager[object]:
    return tf.name_scope(f"batchfit{number}_")


def ops_of(function: Callable[..., object], *arguments: Any) -> list[Op]:
    def traced(*given: Any) -> None:
        with inlining():
            function(*given)

    def sizes(tensors: Sequence[Any]) -> list[int | None]:
        return [tensor.shape.num_elements() for tensor in tensors]

    def is_kept(tensor: Any) -> bool:
        users = (op for op in tensor.consumers() if op.type not in _READ_NO_VALUES)
        return tensor.dtype.is_numpy_compatible and any("gradient_tape" in op.name for op in users)

    ops = []
    graph = tf.function(functools.partial(traced), autograph=False).get_concrete_function(*arguments).graph
    for op in graph.get_operations():
        if "gradient_tape" not in op.name and op.type not in _READ_NO_VALUES:
            scopes = re.findall(r"batchfit(\d+)_", op.name)
            size = 0 if op.type == "ReadVariableOp" else sum(map(nbytes, filter(is_kept, op.outputs)))
            place = int(scopes[-1]) if scopes else None
            name = "CustomGradient" if "_gradient_op_type" in op.node_def.attr else op.type
            ops.append(Op(name, place, sizes(op.inputs), sizes(op.outputs), size, bool(_STATEFUL.search(op.type))))
    return ops


def evaluator(function: Callable[..., Any]) -> Callable[..., Any]:
    def evaluate(*arguments: Any) -> Any:
        with inlining():
            return function(*arguments)

    return evaluate
