"""How an update is run. That is a fact about one device: it may change at any step, and is in no checkpoint."""

import dataclasses
import math
from typing import Any

from batchfit._core.text import listed
from batchfit._recovery.parts import Part

#: BatchNorm may see parts of this many rows or more, as it would on several GPUs.
BATCH_NORM_ROWS = 32
ACCEPTING_PARTS = 'Pass loss_reduction="mean" to accept parts all the same, with the update that they make.'


@dataclasses.dataclass(frozen=True)
class Recomputed:
    """A module that keeps no activations, and runs its forward pass again during the backward pass."""

    #: The module's name in `named_modules()`.
    name: str
    #: Where only some consecutive layers of a `Sequential` are meant: their start and stop.
    layers: tuple[int, int] | None = None
    #: Where it is recomputed by rows: the most rows of a piece, and the most values in a piece's inputs.
    rows: int | None = None
    values: int | None = None

    @property
    def label(self) -> str:
        return f"{self.name}[{self.layers[0]}:{self.layers[1]}]" if self.layers else self.name


@dataclasses.dataclass(frozen=True)
class Way:
    """The default is the whole batch, as without batchfit."""

    #: The most rows in a part, and the most values.
    rows: float = math.inf
    weight: float = math.inf
    recomputed: tuple[Recomputed, ...] = ()
    #: The share of the activations that recomputing aims to leave. 0 when it can save no more.
    share: float = 1.0
    #: The share that it does leave. A part that takes no more of the limits fits without it.
    kept: float = dataclasses.field(default=0.0, compare=False)

    @property
    def has_parts(self) -> bool:
        return min(self.rows, self.weight) < math.inf

    def _fullness(self, part: Part) -> float:
        return max(part.load / self.rows, part.weight / self.weight if self.weight < math.inf else 0)

    def parts_for(self, batch: Part) -> int:
        return min(batch.rows, math.ceil(max(1, self._fullness(batch) - 1e-9)))

    def spares(self, part: Part) -> bool:
        """Whether a part of short rows does without the recomputing that the longest need."""
        return bool(self.recomputed and part.places and self._fullness(part) <= self.kept)

    @property
    def modules_in_words(self) -> str:
        return listed([module.label or "the whole model" for module in self.recomputed])


@dataclasses.dataclass(frozen=True)
class Evidence:
    """What is known of running a step on parts of its batch."""

    #: Why the parts would not make the batch's update, as a clause.
    refusal: str | None = None
    #: False where the rows could not tell, so that a later batch may.
    is_final: bool = True
    #: Why parts come only after recomputing, as a clause.
    drawback: str | None = None
    least_rows: int = 1
    #: Whether other batches than the user's make the same update, if each is weighted by its rows.
    may_regroup: bool = False
    #: The trainer divides the loss by a count over the whole update, so that any batches add up.
    is_promised: bool = False
    #: The framework's own account of how the loss adds up.
    reduction: Any = None

    def rules_out(self, way: Way) -> bool:
        return bool(self.refusal or (self.drawback and way.share))


NO_ROW_FITS = Evidence("not even one row fits", is_final=False)
