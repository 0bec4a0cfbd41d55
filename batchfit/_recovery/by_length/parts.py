"""Rows of a padded batch at a smaller width, and the batches of one update as a single batch."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from batchfit._data.array_ops import concatenate
from batchfit._data.nodes import arrays_in, with_arrays
from batchfit._data.padding import Padding, Shapes, shapes_of, widened
from batchfit._recovery.parts import Part, Slice

#: Under a compiler no part is more times narrower than the longest rows. That leaves five widths.
_MOST_ROUNDED_OFF = 16


@dataclasses.dataclass(frozen=True)
class RowMemory:
    """What a row takes: `base` up to the widths `least`, and from there so much for each position.

    Memory that grows with the square of a length lies below that line.
    """

    base: float
    least: Any = 0
    per_position: Any = 0

    def at(self, widths: Any) -> Any:
        return self.base + (np.maximum(0, widths - self.least) * self.per_position).sum(-1)


@dataclasses.dataclass(frozen=True)
class Trimming:
    """How far rows may be trimmed. Arrays have an entry for each of the padding's lengths."""

    padding: Padding
    #: The narrowest and the widest rows for which padding was seen to make no difference.
    narrowest: Any = 1
    widest: Any = math.inf
    #: Each shape is compiled, so widths are powers of two.
    rounds: bool = False
    #: None where no number of rows is known to be the most that fits.
    memory: RowMemory | None = None


class Padded:
    """A batch whose rows' lengths have been read. A way's limits are for rows with the shapes `longest`.

    No row counts for less than `least_load` of such a row.
    """

    def __init__(self, whole: Part, trimming: Trimming, longest: Shapes, least_load: float = 0) -> None:
        self._least_load = least_load
        self.batch, self.rows, self.trimming = whole.batch, whole.rows, trimming
        self.widths, self._longest = (trimming.padding.widths(shapes) for shapes in (shapes_of(self.batch), longest))
        self.lengths = trimming.padding.of_rows(self.batch)
        self.row_weight = sum(map(math.prod, longest))

    @property
    def shortest_first(self) -> Any:
        return np.argsort((self.lengths / self.widths).sum(1), kind="stable")

    def widths_for(self, lengths: Any) -> Any:
        widths = np.maximum(lengths, self.trimming.narrowest)
        if self.trimming.rounds:
            widths = 2 ** np.ceil(np.log2(np.maximum(widths, self._longest / _MOST_ROUNDED_OFF))).astype(int)
        return np.minimum(widths, self.widths)

    def load_of_a_row(self, widths: Any) -> Any:
        """A row's memory as a share of the longest row's. Any one length may be what sets the peak."""
        by_width, memory = np.maximum((widths / self._longest).max(-1), self._least_load), self.trimming.memory
        return np.maximum(by_width, memory.at(widths) / memory.at(self._longest)) if memory else by_width

    def part(self, places: Sequence[int], widths: Any = None) -> Trimmed:
        """A part whose rows keep their order, since a step may rely on a batch that came sorted."""
        rows = sorted(map(int, places))
        return Trimmed(self, rows, self.widths_for(self.lengths[rows].max(0)) if widths is None else widths)


class Trimmed(Part):
    places: list[int]

    def __init__(self, source: Padded, places: list[int], widths: Any) -> None:
        self.source, self.places, self.widths, self.rows = source, places, widths, len(places)

    @property
    def batch(self) -> Any:
        source = self.source
        return source.trimming.padding.trimmed(source.batch, source.rows, self.places, self.widths)

    @functools.cached_property
    def load(self) -> float:
        return self.rows * float(self.source.load_of_a_row(self.widths))

    @functools.cached_property
    def weight(self) -> int:
        return math.ceil(self.load * self.source.row_weight)

    def split(self, count: int) -> list[Part]:
        """The longest rows come first, and each part is trimmed anew."""
        longest_first = [place for place in self.source.shortest_first[::-1] if place in self.places]
        return list(map(self.source.part, np.array_split(longest_first, min(count, self.rows))))

    def chunks(self, rows: int) -> list[Part]:
        """Smaller parts at this part's widths, for a comparison with it."""
        starts = range(0, self.rows, rows)
        return [Trimmed(self.source, self.places[start : start + rows], self.widths) for start in starts]

    def with_a_neighbour(self, batch: Part) -> Part:
        first_place = self.places[0]
        return self.source.part(
            [first_place, next(place for place in self.source.shortest_first if place != first_place)]
        )


class Joined(Slice):
    """The batches of one update. It is never run whole, only cut or as those batches."""

    def __init__(self, batches: list[Part], shapes: Shapes, padding: Padding | None) -> None:
        wide = [widened(one.batch, shapes, padding) for one in batches]
        columns = (concatenate(first, others, 0) for first, *others in zip(*map(arrays_in, wide), strict=True))
        rows = sum(one.rows for one in batches)
        super().__init__(with_arrays(wide[0], columns), rows, 0, rows)
        self._batches = batches

    @property
    def as_drawn(self) -> list[Part]:
        return self._batches

    def _between(self, edges: Any) -> list[Part]:
        return Slice(self._whole, self.rows, 0, self.rows)._between(edges)
