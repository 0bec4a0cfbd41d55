"""How memory follows a batch's rows and their lengths, where no trial can measure it."""

import dataclasses
import math
from collections.abc import Iterable

from batchfit._data.nodes import Batch, arrays_in, shape_of

Shape = tuple[int, ...]


def relative_memory(shape: Shape, measured: Shape) -> float:
    """How many times the memory it may take. An axis that is longer counts twice, as under attention."""
    rows, *others = (length / known for length, known in zip(shape, measured, strict=False))
    return rows * max(math.prod(others), max(others, default=0) ** 2)


@dataclasses.dataclass(frozen=True)
class Capacity:
    """The batches that are known to fit, for where a larger one must not even be tried."""

    #: For each batch, the shapes of its arrays.
    batches: tuple[tuple[Shape, ...], ...]
    #: There is room for so many times their memory.
    headroom: float = 1

    @classmethod
    def of(cls, batches: Iterable[Batch], headroom: float = 1) -> "Capacity":
        return cls(tuple(map(_shapes, batches)), headroom)

    def parts_for(self, batch: Batch) -> int:
        shapes = _shapes(batch)
        if shapes in self.batches and self.headroom >= 1:
            return 1
        loads = [max(map(relative_memory, shapes, sized), default=1) for sized in self.batches]
        return max(1, math.ceil(min(loads) / max(self.headroom, 1e-9) - 1e-9))


def _shapes(batch: Batch) -> tuple[Shape, ...]:
    return tuple(tuple(length or 1 for length in shape_of(array) or ()) for array in arrays_in(batch))
