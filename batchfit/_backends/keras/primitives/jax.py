"""XLA overlaps unrolled pieces, and merges a second pass with the first. A loop and a branch keep it from both."""

import itertools
import math
import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from batchfit._backends.keras.internals import devices_of_a_batch
from batchfit._backends.keras.primitives import Op, Pure

evaluator = jax.jit


def _is_float(array: Any) -> bool:
    return bool(jnp.issubdtype(array.dtype, jnp.inexact))


def checkpoint(function: Pure, values: Sequence[Any], inputs: Sequence[Any]) -> list[Any]:
    # As a program it is traced once, and what it closes over becomes an argument.
    program = jax.make_jaxpr(lambda values, inputs: function(values, inputs, 0))(list(values), list(inputs))

    def run(*arguments: Any) -> list[Any]:
        count = len(program.consts)
        return jax.core.eval_jaxpr(program.jaxpr, arguments[:count], *arguments[count:])

    def backward(arguments: Sequence[Any], upstream: Sequence[Any]) -> tuple[Any, ...]:
        def gradients() -> list[Any]:
            return list(filter(_is_float, jax.vjp(run, *arguments)[1](list(upstream))))

        def zeros() -> list[Any]:
            return list(map(jnp.zeros_like, filter(_is_float, arguments)))

        first = sum(gradient.ravel()[:1].sum().astype("float32") for gradient in upstream if _is_float(gradient))
        found = iter(jax.lax.cond(first * first == -1, zeros, gradients))  # never true, which XLA cannot know
        return tuple(next(found) if _is_float(argument) else None for argument in arguments)

    recomputed = jax.custom_vjp(run)
    recomputed.defvjp(lambda *arguments: (run(*arguments), arguments), backward)
    return recomputed(*map(jnp.asarray, (*program.consts, *values, *inputs)))


def checkpoint_by_rows(function: Pure, values: Sequence[Any], inputs: Sequence[Any], rows: int) -> list[Any]:
    """Under `DataParallel` each piece has `rows` rows of each device, so that none of them has to move."""
    devices = devices_of_a_batch()
    per_device = len(inputs[0]) // devices
    pieces = math.ceil(per_device / rows)
    rows = math.ceil(per_device / pieces)

    def stacked(array: Any) -> Any:
        array, rest = array.reshape(devices, per_device, *array.shape[1:]), array.shape[1:]
        if pieces * rows > per_device:  # the outputs of the repeated rows are dropped, so they give no gradient
            array = array[:, np.arange(pieces * rows) % per_device]
        return array.reshape(devices, pieces, rows, *rest).swapaxes(0, 1).reshape(pieces, devices * rows, *rest)

    def joined(array: Any) -> Any:
        rest = array.shape[2:]
        array = array.reshape(pieces, devices, rows, *rest).swapaxes(0, 1).reshape(devices, pieces * rows, *rest)
        return array[:, :per_device].reshape(devices * per_device, *rest)

    piece = jax.checkpoint(lambda given: function(values, *given), prevent_cse=False)
    return list(map(joined, jax.lax.map(piece, (list(map(stacked, inputs)), jnp.arange(pieces)))))


def is_dense(value: Any) -> bool:
    return isinstance(value, jax.Array)


def scope(number: int) -> AbstractContextManager[object]:
    return jax.named_scope(f"batchfit{number}_")


def ops_of(function: Callable[..., object], *arguments: Any) -> list[Op]:
    def sizes(variables: Sequence[Any]) -> list[int | None]:
        return [math.prod(getattr(variable.aval, "shape", ())) for variable in variables]

    def is_backward(equation: Any) -> bool:
        return "transpose" in str(equation.source_info.name_stack)

    ops, equations = [], jax.make_jaxpr(lambda *given: function(*given) and None)(*arguments).eqns
    kept = {id(variable) for equation in filter(is_backward, equations) for variable in equation.invars}
    for equation in itertools.filterfalse(is_backward, equations):
        scopes = re.findall(r"batchfit(\d+)_", str(equation.source_info.name_stack))
        nbytes = sum(one.aval.size * one.aval.dtype.itemsize for one in equation.outvars if id(one) in kept)
        place = int(scopes[-1]) if scopes else None
        name = f"{equation.primitive.name} {equation.params.get('name', '')}".strip()
        ops.append(Op(name, place, sizes(equation.invars), sizes(equation.outvars), nbytes, bool(equation.effects)))
    return ops
