"""What recomputing needs of each of Keras's backends. `keras.remat` moves state twice, and XLA undoes it."""

import importlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import keras

#: Takes the values of variables, the inputs, and which piece of the rows these are. It has no side effects.
Pure = Callable[[Sequence[Any], Sequence[Any], Any], list[Any]]


class Op(NamedTuple):
    """One operation of a forward pass."""

    name: str
    #: The number of the innermost `scope` around it.
    scope: int | None
    #: The values in each input and in each output. None where the data decides.
    inputs: list[int | None]
    outputs: list[int | None]
    #: What the backward pass needs of it.
    nbytes: int
    #: A second run would give other values, or repeat an effect.
    is_stateful: bool = False


class Primitives(Protocol):
    def checkpoint(self, function: Pure, values: Sequence[Any], inputs: Sequence[Any]) -> list[Any]:
        """Keeps only its arguments for the backward pass, which runs `function` again."""

    def checkpoint_by_rows(self, function: Pure, values: Sequence[Any], inputs: Sequence[Any], rows: int) -> list[Any]:
        """Checkpoints at most `rows` rows at a time, one piece after another, and joins the outputs."""

    def is_dense(self, value: Any) -> bool:
        """Whether it is a tensor that is neither ragged nor sparse."""

    def scope(self, number: int) -> AbstractContextManager[object]: ...

    def ops_of(self, function: Callable[..., object], *arguments: Any) -> list[Op]:
        """It keeps no activations. Layers that it calls may see tensors that have no values."""

    def evaluator(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps `function` for a few forward passes that need no gradient."""


def primitives() -> Primitives:
    return importlib.import_module(f"{__name__}.{keras.backend.backend()}")
