"""Predicts the time of a cut, and finds the one that takes least. Pure arithmetic."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from batchfit._recovery.by_length.parts import Padded, Trimmed
from batchfit._recovery.way import Way

#: Costs are powers of this, so that noise in timing seldom changes a cut. Near its best, a cut's time hardly moves.
_COARSE = 4
#: A backward pass takes about two forward passes, and recomputing adds a third.
_RECOMPUTED = 4 / 3
#: A larger batch is cut only at so many places, evenly spread.
_MOST_EDGES = 128


@dataclasses.dataclass(frozen=True)
class Costs:
    """The cost of one pass, and of one position in each length of a row. The dearest position costs 1."""

    of_a_pass: float
    of_a_position: tuple[float, ...]

    @classmethod
    def rounded(cls, of_a_pass: float, of_a_position: Sequence[float]) -> "Costs":
        """Makes costs from seconds. A pass's is rounded up, so that no false gain is promised."""
        unit = max(of_a_position)
        positions = (_COARSE ** round(math.log(cost / unit, _COARSE)) for cost in of_a_position)
        return cls(_COARSE ** math.ceil(math.log(of_a_pass / unit, _COARSE)), tuple(positions))

    def as_drawn(self, rows: int, widths: Any, passes: int, way: Way) -> float:
        positions = rows * float(np.dot(widths, self.of_a_position))
        return (passes * self.of_a_pass + positions) * (_RECOMPUTED if way.recomputed else 1)

    def _of_parts(self, batch: Padded, rows: Any, widths: Any, way: Way) -> Any:
        """A part that does not fit counts as the passes that it will be split into."""
        load = rows * batch.load_of_a_row(widths)
        fullness = np.maximum(load / way.rows, load * batch.row_weight / way.weight)
        passes = np.clip(np.ceil(fullness - 1e-9), 1, np.maximum(1, rows))
        cost = passes * self.of_a_pass + rows * (widths @ self.of_a_position) + (passes > 1)
        return cost * np.where(bool(way.recomputed) & (fullness > way.kept), _RECOMPUTED, 1)

    def _longest_first(self, batch: Padded) -> Any:
        return np.argsort(-(batch.lengths @ self.of_a_position), kind="stable")

    def cheapest(self, batch: Padded, way: Way) -> tuple[float, list[Trimmed]]:
        """The cut of the sorted rows whose parts cost least together, by dynamic programming over its edges."""
        order = self._longest_first(batch)
        edges = np.linspace(0, batch.rows, min(batch.rows, _MOST_EDGES) + 1).astype(int)
        longest = np.maximum.reduceat(batch.lengths[order], edges[:-1])
        # A row for each edge that a part may start at, and a column for each that it may stop at.
        rows = np.maximum(0, edges[None, 1:] - edges[:-1, None])
        widths = batch.widths_for(np.maximum.accumulate(np.where(rows[..., None] > 0, longest, 1), axis=1))
        costs = self._of_parts(batch, rows, widths, way)
        least, starts = np.zeros(len(edges)), [0]
        for stop in range(1, len(edges)):
            totals = least[:stop] + costs[:stop, stop - 1]
            starts.append(int(totals.argmin()))
            least[stop] = totals[starts[-1]]
        chosen = [len(edges) - 1]
        while chosen[0]:
            chosen.insert(0, starts[chosen[0]])
        return float(least[-1]), [batch.part(order[start:stop]) for start, stop in itertools.pairwise(edges[chosen])]

    def in_equal_parts(self, batch: Padded, way: Way, rows: int) -> tuple[float, list[Trimmed]]:
        """Cuts parts of `rows` rows, which divides the batch. To a compiler each number of rows is a new shape."""
        places = self._longest_first(batch).reshape(-1, rows)
        widths = batch.widths_for(batch.lengths[places].max(1))
        return float(self._of_parts(batch, rows, widths, way).sum()), list(map(batch.part, places))
