"""What a step was seen to compute. Each tensor is folded into a short vector on the host."""

import enum
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

#: A tensor is folded into this many sums. It is prime, so that no axis of a weight lines up with it.
FOLDS = 61
#: A recurrent cell is called once for each position.
MOST_CALLS = 5000


class Saving(enum.Enum):
    """A way to save memory, which advice must not name where the step has it."""

    HALF_PRECISION = enum.auto()
    CHECKPOINTING = enum.auto()
    ACCUMULATION = enum.auto()
    LIGHT_OPTIMIZER = enum.auto()


class Call(NamedTuple):
    """One call of a module or a layer."""

    name: str
    inputs: Any
    outputs: Any
    #: The epsilon of the least precise type among its outputs.
    epsilon: float
    #: A stamp of the global random generators as the call ended.
    generators: int
    output_bytes: int = 0
    savings: frozenset[Saving] = frozenset()


@dataclass
class StepSeen:
    """One train step, whose updates were held back."""

    losses: list[float] = field(default_factory=list)
    #: They are from the logs, which may give the mean of what the gradient is the sum of.
    are_logged: bool = False
    #: The optimizer and the gradient of each update.
    updates: list[tuple[Any, Any]] = field(default_factory=list)
    #: It gave an optimizer a learning rate that does not depend on the one before.
    assigns_rate: bool = False


#: Runs a step on a batch of some size, at some draw.
Observer = Callable[[int, int], StepSeen]


def generators_stamp(*other_states: bytes) -> int:
    """A value that is drawn once and cached shifts all later draws of the first look, though it is no hidden state."""
    _, keys, place, *_ = np.random.get_state()
    return hash((random.getstate(), keys.tobytes(), place, *other_states))


def joined(vectors: Any) -> Any:
    return np.concatenate([np.zeros(0), *(np.asarray(vector, np.float64).ravel() for vector in vectors)])
