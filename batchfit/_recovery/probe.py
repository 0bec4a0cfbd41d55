"""What cutting by length has to see of a step."""

import abc
import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from batchfit._core.errors import BatchFitError
from batchfit._data.nodes import Batch
from batchfit._recovery.parts import Part
from batchfit._recovery.way import Way

#: Gradients in half precision differ by about 1% with the shape of their batch.
_WIDEST_TOLERANCE = 0.03
#: One ReLU in a million that rounds to the other side moves a gradient by about 0.1%, so float32 needs this much.
_POWER_OF_EPSILON = 0.4


def tolerance_for(epsilon: float) -> float:
    """How far two results that should be equal may differ, relative to their size."""
    return min(_WIDEST_TOLERANCE, epsilon**_POWER_OF_EPSILON)


class CannotTellError(BatchFitError):
    """These rows show nothing either way, and later ones may."""


@dataclasses.dataclass
class Seen:
    """What a step did in the checks that it has passed. A part that does anything else is taken back."""

    lines: set[Hashable] = dataclasses.field(default_factory=set)
    effects: set[Hashable] = dataclasses.field(default_factory=set)
    outlines: set[Hashable] = dataclasses.field(default_factory=set)

    def add(self, other: "Seen") -> None:
        self.lines |= other.lines
        self.effects |= other.effects
        self.outlines |= other.outlines


class Probe(abc.ABC):
    """Runs a step in passes that leave no trace. It raises `DoesNotAddUpError` for a difference."""

    has_gradients = False
    #: The step gives or changes more than a loss and its gradients.
    has_outputs = True
    #: Each new shape costs a compilation.
    is_compiled = False
    #: The relative error that the latest passes' precision allows.
    tolerance = 0.0

    def __init__(self) -> None:
        self.seen = Seen()

    def looking(self) -> contextlib.AbstractContextManager[object]:
        """Surrounds several of the calls below, which may then share some of their work."""
        return contextlib.nullcontext()

    def require_same_gradient(self, padded: Any, trimmed: Sequence[Any]) -> None:
        """The batches hold the same rows."""
        raise NotImplementedError("only a probe that has gradients is asked for this")

    def outputs(self, together: Part, pieces: Sequence[Part]) -> tuple[Any, list[Any]]:
        """The outputs of a batch, and of each of its pieces. Both must leave the same state behind."""
        raise NotImplementedError("only a probe that has outputs is asked for this")

    @abc.abstractmethod
    def timing(self, way: Way) -> contextlib.AbstractContextManager[Callable[[Any], None]]:
        """Gives a function that runs a part as the executor would, and waits for the device."""

    @abc.abstractmethod
    def bytes_of(self, batch: Batch) -> float:
        """Any measure that follows a pass's memory."""
