"""Sees what a pipeline's batches have in common that another size could break."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from batchfit._data import array_ops, batches, nodes
from batchfit._data.data import Harm, Mismatch
from batchfit._data.nodes import Batch

#: With less to go by, random labels could look laid out.
_LEAST_BATCHES, _LEAST_ROWS = 4, 32
#: A column with more values to a row than this is not looked at for labels.
_WIDEST_LABEL = 1024


def batches_to_see(size: int) -> int:
    """How many of the user's own batches show their layout."""
    return max(_LEAST_BATCHES, -(-2 * _LEAST_ROWS // size))


def _labels(batch: Batch) -> dict[int, list[bytes]]:
    """The columns that could be labels or groups, by their place in the batch, with a value for each row."""
    found = {}
    for place, leaf in enumerate(nodes.leaves(batch)):
        is_narrow = nodes.is_array(leaf) and len(leaf.shape) <= 2 and (leaf.shape[-1] or 0) <= _WIDEST_LABEL
        if is_narrow or (nodes.is_array(leaf) and len(leaf.shape) == 1) or isinstance(leaf, list | tuple):
            try:
                column = np.asarray(leaf if isinstance(leaf, list | tuple) else array_ops.as_numpy(leaf))
            except (TypeError, ValueError, RuntimeError):  # of a kind that NumPy does not have
                continue
            if column.ndim:
                found[place] = [repr(row).encode() if column.dtype.hasobject else row.tobytes() for row in column]
    return found


def _rows_for_each(labels: list[bytes]) -> int | None:
    """None unless there are several labels, and each has as many rows as the others."""
    _, counts = np.unique(np.array(labels, object), return_counts=True)
    return int(counts[0]) if len(counts) > 1 and counts.min() == counts.max() > 1 else None


def _merely_cycles(labels: list[bytes]) -> bool:
    period = len(set(labels))
    return labels[period:] == labels[:-period]


def layout_of(user_batches: Sequence[Any]) -> dict[int, int]:
    """The number of rows for each label, for each column (by its place) where all batches have the same."""
    seen = list(map(_labels, user_batches))
    layout = {}
    for place in seen[0] if len(seen) >= _LEAST_BATCHES else ():
        columns = [labels.get(place, []) for labels in seen]
        if not (count := _rows_for_each(columns[0])) or any(_rows_for_each(column) != count for column in columns):
            continue
        joined = [label for column in columns for label in column]
        if len(joined) >= _LEAST_ROWS and not _merely_cycles(joined):
            layout[place] = count
    return layout


def broken_layout(
    layout: dict[int, int], new_batches: Sequence[Any], size: int, laid_out_anew: bool
) -> Mismatch | None:
    """Finds a layout that the new batches lose. The user's code may choose another number of rows for each label."""
    for labels in map(_labels, new_batches):
        for place, count in layout.items():
            now = _rows_for_each(labels.get(place, []))
            if now is None or not (laid_out_anew or now == count):
                return Mismatch(f"each batch has {count} rows for each of its labels, and at {size:,} it would not")
    return None


def _shapes(batch: Batch) -> list[Any]:
    return [tuple(leaf.shape) for leaf in nodes.leaves(batch) if nodes.is_array(leaf)]


def ignored_size(user_batch: Any, new_batch: Any, size: int) -> Mismatch | None:
    """Finds data that was asked for another size than the user's, and yields the same shapes."""
    if _shapes(user_batch) and _shapes(user_batch) == _shapes(new_batch):
        return Mismatch(f"asked for {size:,} rows, the data yields batches of the same shape as before", Harm.FAILURE)
    return None


def why_not_cut(drawn: Sequence[Any]) -> str | None:
    """Why these batches, the first of a pipeline, cannot be cut along their first axis and joined again."""
    if any(len({shape[0] for shape in _shapes(batch)}) > 1 for batch in drawn):
        return "the arrays of a batch differ in their number of rows"
    counts = list(map(batches.rows_in, drawn))
    # An epoch's last batch may be short, and a pipeline that repeats has it again and again.
    if len({*counts} - {max(counts)}) > 1 or counts[0] != max(counts):
        return "its batches differ in their number of rows"
    return None if have_one_shape(drawn) else "its batches differ in shape, and how they are padded is not known"


def row_shapes(batch: Batch) -> list[Any]:
    return [shape[1:] for shape in _shapes(batch)]


def have_one_shape(drawn: Sequence[Any]) -> bool:
    return all(row_shapes(batch) == row_shapes(drawn[0]) for batch in drawn)
