"""Remembers what ran out of memory, and says which batches not to try whole."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any

from batchfit._core.result import Result
from batchfit._data.nodes import Batch, arrays_in, shape_of
from batchfit._data.padding import Shapes
from batchfit._data.splitting import weight_of
from batchfit._plan.run import Sizes
from batchfit._recovery.way import Evidence, Way

#: Heavy batches are tried whole again after so many were split. It doubles with each error.
_FIRST_WAIT = 4
#: After this many waits' worth of batches without an error, the next shortage is taken for a new one.
_CALM = 4


class Shortage:
    def __init__(self) -> None:
        self._lightest_failed = math.inf
        #: The way that the latest error led to.
        self.way = Way()
        self._wait, self._split_in_a_row, self._since_error = _FIRST_WAIT // 2, 0, 0

    def way_for(self, batch: Batch, may_relax: bool) -> Way | None:
        """Called once for each batch. Until there has been an error, it does not look at it."""
        self._since_error += 1
        if self._lightest_failed == math.inf or weight_of(batch) < self._lightest_failed:
            return None
        self._split_in_a_row += 1
        if self._split_in_a_row > self._wait and may_relax:
            self._lightest_failed = math.inf  # if this one fails, it is remembered anew
            return None
        return self.way

    def note_error(self, batch: Batch, way: Way, was_relaxed: bool) -> None:
        self._lightest_failed, self.way = min(self._lightest_failed, weight_of(batch)), way
        if was_relaxed:
            is_new = self._split_in_a_row <= self._wait and self._since_error > _CALM * self._wait
            self._wait = _FIRST_WAIT if is_new else 2 * self._wait
            self._split_in_a_row = self._since_error = 0


@dataclasses.dataclass(frozen=True)
class Sized:
    """The batches that trials have run, for where a larger one must not even be tried."""

    #: For each batch, the shapes of its arrays.
    batches: tuple[tuple[tuple[int, ...], ...], ...]
    #: There is room for so many times their memory.
    headroom: float = 1

    @classmethod
    def of(cls, batches: Iterable[Any], headroom: float = 1) -> "Sized":
        return cls(tuple(map(_shapes, batches)), headroom)

    def parts_for(self, batch: Batch) -> int:
        shapes = _shapes(batch)
        if shapes in self.batches and self.headroom >= 1:
            return 1
        loads = [max(map(_load, shapes, sized), default=1) for sized in self.batches]
        return max(1, math.ceil(min(loads) / max(self.headroom, 1e-9) - 1e-9))


@dataclasses.dataclass(frozen=True)
class Splitting:
    """What a search has found out for the run's executor."""

    #: By stage.
    sized: Mapping[str, Sized] = dataclasses.field(default_factory=dict)
    #: Why a batch must not be cut along its first axis, though it could be.
    refusal: str | None = None
    #: For the steps that follow a fit: the rows of its largest batches.
    rows_in_fit: int = 0
    #: How training starts.
    way: Way = dataclasses.field(default_factory=Way)
    #: Set where the step is not to be checked again: in a trial, and where no batch of the recipe is ever at hand.
    evidence: Evidence | None = None
    #: Set where the trainer draws other batches than those that the loss is to see.
    recipe: Sizes | None = None
    #: The shapes of one of the longest rows, on which the way was tried.
    longest: Shapes | None = None

    @property
    def is_needed(self) -> bool:
        """Whether training has to go through the executor, even if it is to survive no error."""
        return self.way != Way() or self.recipe is not None

    @classmethod
    def after(cls, result: Result | None) -> "Splitting":
        return cls(rows_in_fit=max(result.batch_size, result.val_batch_size or 0) if result else 0)


def _shapes(batch: Batch) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(length or 1 for length in shape_of(array) or ()) for array in arrays_in(batch))


def _load(shape: tuple[int, ...], sized: tuple[int, ...]) -> float:
    """How many times the memory it may take. An axis that is longer counts twice, as under attention."""
    rows, *others = (length / sized_length for length, sized_length in zip(shape, sized, strict=False))
    return rows * max(math.prod(others), max(others, default=0) ** 2)
