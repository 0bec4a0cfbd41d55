"""Learns a step's time and memory against its rows and their lengths, from a few small passes."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np

from batchfit._data.nodes import Batch
from batchfit._recovery.by_length.checking import NoRoomError, looked_at, rows_that_fit
from batchfit._recovery.by_length.costs import Costs
from batchfit._recovery.by_length.parts import Padded, RowMemory
from batchfit._recovery.probe import Probe
from batchfit._recovery.way import Way

#: The first pass at a shape compiles or tunes. The quickest of these counts.
_PASSES = 3
#: Passes grow by this factor until one takes as many times the smallest. A GPU hides the cost of a few rows.
_GROWTH = 4
#: Of the smallest pass: what a difference must be to be no noise, and the least that is put down to the pass itself.
_LEAST_SHARE = 0.05


def seconds_of(run: Callable[[Any], None], batch: Batch) -> float:
    started = time.perf_counter()
    run(batch)
    return time.perf_counter() - started


def _with_one_at_full_width(batch: Padded, narrow: Any) -> list[Any]:
    return [np.where(np.arange(len(narrow)) == place, batch.widths, narrow) for place in range(len(narrow))]


def costs_of(batch: Padded, way: Way, probe: Probe) -> Costs:
    order = batch.shortest_first
    narrow = batch.part(order[:1]).widths

    def seconds(rows: int, widths: Any) -> float:
        part = batch.part([order[0]] * rows, widths)
        with probe.timing(way) as run:
            return min(seconds_of(run, part.batch) for _ in range(_PASSES))

    def per_position(place: int, widths: Any) -> float:
        rows, most, found = 1, rows_that_fit(batch, widths, way, batch.rows), 0.0
        while True:
            try:
                taken = looked_at(lambda: seconds(rows, widths))  # noqa: B023 - it is called at once
            except NoRoomError:
                if found or widths[place] // 2 <= narrow[place]:
                    return found or smallest / narrow[place]
                widths, most = np.maximum(narrow, widths // 2), 1
                continue
            found = max(taken - smallest, _LEAST_SHARE * smallest) / max(1, rows * widths[place] - narrow[place])
            if taken >= _GROWTH * smallest or rows == most:
                return found
            rows = min(most, rows * _GROWTH)

    smallest = looked_at(lambda: seconds(1, narrow))
    positions = [per_position(*pair) for pair in enumerate(_with_one_at_full_width(batch, narrow))]
    return Costs.rounded(max(smallest - np.dot(narrow, positions), _LEAST_SHARE * smallest), positions)


def row_memory_of(batch: Padded, probe: Probe) -> RowMemory:
    """A row's memory against its length. Where it cannot be measured, each row counts as the longest."""
    first = batch.shortest_first[0]
    narrow = batch.part([first]).widths

    def nbytes(rows: int, widths: Any) -> float:
        return looked_at(lambda: probe.bytes_of(batch.part([first] * rows, widths).batch))

    try:
        one, two = nbytes(1, narrow), nbytes(2, narrow)
        growth = np.array([nbytes(1, widths) - one for widths in _with_one_at_full_width(batch, narrow)])
    except NoRoomError:
        return RowMemory(1)
    return RowMemory(max(1, two - one), narrow, np.maximum(0, growth) / np.maximum(1, batch.widths - narrow))
