"""For `map_batches`: calls a function on rows of about one length, and puts its outputs back in the rows' order."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from batchfit._core.errors import InputError
from batchfit._data.array_ops import concatenate
from batchfit._data.nodes import node_of, shape_of

#: The rows that are sorted together, and whose outputs are held at once.
_WINDOW = 1024
#: The longest row in a call is less than this many times the shortest.
_SPREAD = 2**0.5


class Row(NamedTuple):
    place: int
    value: Any
    weight: int


class Call(NamedTuple):
    rows: list[Row]
    output: Any


def in_sorted_windows(calls_over: Callable[[Iterator[Row], str], Iterator[Call]], rows: Iterator[Row]) -> Iterator[Any]:
    while window := list(itertools.islice(rows, _WINDOW)):
        on_other_rows = f"All rows before row {window[0].place:,} are done."
        by_length = itertools.groupby(
            sorted(window, key=lambda row: row.weight), lambda row: math.ceil(math.log(row.weight, _SPREAD))
        )
        calls = [call for _, alike in by_length for call in calls_over(alike, on_other_rows)]
        order = np.argsort([row.place for call in calls for row in call.rows]).tolist()
        yield _in_order([call.output for call in calls], [len(call.rows) for call in calls], order)


def _in_order(outputs: Sequence[Any], rows: Sequence[int], order: list[int]) -> Any:
    """`outputs` are those of calls on so many rows."""
    shapes = [shape_of(output) or () for output in outputs]
    if [shape[:1] for shape in shapes] == [(count,) for count in rows] and len({one[1:] for one in shapes}) == 1:
        return concatenate(outputs[0], outputs[1:], 0)[order]
    nodes = [node for node in map(node_of, outputs) if node]
    if len(nodes) == len(outputs):
        lengths = [len(node.children) for node in nodes]
        if isinstance(outputs[0], list) and lengths == list(rows):
            entries = [child for node in nodes for child in node.children]
            return [entries[place] for place in order]
        if len(set(lengths)) == 1:
            columns = zip(*(node.children for node in nodes), strict=True)
            return nodes[0].rebuilt([_in_order(column, rows, order) for column in columns])
    if all(output is None for output in outputs):
        return None
    raise InputError(
        "With by_length=True the function must return an entry for each row: a list, or arrays whose other axes are "
        "the same in every call. Return a list of rows, or leave by_length out."
    )
