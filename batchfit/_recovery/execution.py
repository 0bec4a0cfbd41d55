"""What a search hands on to the run's executor."""

import dataclasses
from collections.abc import Mapping

from batchfit._core.result import Result
from batchfit._data.padding import Shapes
from batchfit._plan.run import Sizes
from batchfit._recovery.capacity import Capacity
from batchfit._recovery.way import Evidence, Way


@dataclasses.dataclass(frozen=True)
class Execution:
    #: Keyed by stage.
    capacity: Mapping[str, Capacity] = dataclasses.field(default_factory=dict)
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
    def after(cls, result: Result | None) -> "Execution":
        return cls(rows_in_fit=max(result.batch_size, result.val_batch_size or 0) if result else 0)
