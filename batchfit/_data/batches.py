"""The rows of a nested batch: counting, taking, cutting and joining them.

Trials repeat the rows of columns, with `rows_in` and `take_rows`, and leave an array of another length as it is.
A step gets parts of a real batch only where `rows_of` finds one entry for each row in every array or list. A table of
boxes or edges that points into the rows would be wrong in a part without any error.
"""

import itertools
import numbers
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from batchfit._core.errors import BatchFitError, InputError
from batchfit._data.array_ops import as_numpy, concatenate, sliced, take, values_in
from batchfit._data.nodes import (
    Batch,
    Node,
    arrays_in,
    is_array,
    is_plain_column,
    leaves,
    map_arrays,
    map_leaves,
    node_of,
    shape_of,
)

#: No framework indexes more rows than this.
LARGEST_BATCH = 2**31 - 1
ARGUMENT_FOR_A_BATCH = {"training": "sample=", "validation": "val_data="}
#: A list this short is taken for columns, as in `[inputs, targets]`, and an axis this short for an image's channels.
_FEW = 4
_SINGLE_VALUES = (str, bytes, numbers.Number, os.PathLike, type(None))
#: As with preferred and rejected answers, or two views of an image.
SEVERAL_ROWS_FOR_EACH = "each example has several rows in it, which a cut would part"


class CannotSplitError(BatchFitError):
    """A batch cannot be cut into rows. The message is a clause that says why."""


def has_columns(batch: Batch) -> bool:
    return any(is_array(leaf) or is_plain_column(leaf) for leaf in leaves(batch))


def rows_in(batch: Batch, name: str = "the batch") -> int:
    """The length of the first axis that most of its arrays share."""
    found = leaves(batch)
    lengths = [int(leaf.shape[0]) for leaf in found if is_array(leaf)]
    lengths = lengths or [len(leaf) for leaf in found if is_plain_column(leaf)]
    if not lengths:
        raise InputError(f"There is no array in {name} ({type(batch).__name__}). Pass arrays or tensors, rows first.")
    if not (rows := max(lengths, key=lengths.count)):
        raise InputError(f"There are no rows in {name}. Pass at least one.")
    return rows


def rows_of(batch: Batch) -> int:
    counts = sorted(_possible_counts(batch, is_whole_batch=True) or ())
    if len(counts) == 1 or (counts and counts[-2] <= _FEW):
        return counts[-1]
    if counts:
        raise CannotSplitError(f"it may have {counts[-2]:,} rows or {counts[-1]:,}")
    lengths = sorted({(shape_of(array) or (0,))[0] or 0 for array in arrays_in(batch)})
    if len(lengths) > 1:
        raise CannotSplitError(f"its arrays differ in their number of rows ({', '.join(map(str, lengths[:_FEW]))})")
    raise CannotSplitError(f"the rows of this {type(batch).__name__} cannot be told")


def _possible_counts(value: Any, is_whole_batch: bool = False) -> set[int] | None:
    """None for a single value, which every part gets."""
    shape = shape_of(value)
    if shape == () or isinstance(value, _SINGLE_VALUES):
        return None
    if shape:
        return {shape[0]} if shape[0] else set()
    if (node := node_of(value)) is None:
        return set()
    as_columns = _counts_as_columns(node)
    if not _may_be_rows(node) or (as_columns and is_whole_batch and len(node.children) <= _FEW):
        return as_columns
    holds_records = len(node.children) > _FEW and node_of(node.children[0]) is not None
    return {len(node.children)} | (set() if holds_records else as_columns or set())


def _counts_as_columns(node: Node) -> set[int] | None:
    counts = [count for count in map(_possible_counts, node.children) if count is not None]
    counts = [count for count in counts if count != {1}] or counts  # a single row is broadcast to all
    return set.intersection(*counts) if counts else None


def _may_be_rows(node: Node) -> bool:
    return node.names is None and len({_kind_of(child) for child in node.children if child is not None}) == 1


def _kind_of(value: Any) -> object:
    if (shape := shape_of(value)) is not None:
        return len(shape), str(getattr(value, "dtype", ""))
    return numbers.Number if isinstance(value, numbers.Number) else type(value)


def _with_some_rows(
    batch: Batch, rows: int, of_array: Callable[[Any, bool], Any], of_list: Callable[[list[Any]], list[Any]]
) -> Any:
    """`of_array` is told whether its array has the rows, or is the same for all."""

    def visit(value: Any, prefers_columns: bool) -> Any:
        if shape := shape_of(value):
            return of_array(value, shape[0] == rows)
        if (node := node_of(value)) is None:
            return value
        may_be_rows = len(node.children) == rows and _may_be_rows(node)
        if may_be_rows and not (prefers_columns and rows <= _FEW and rows in (_counts_as_columns(node) or ())):
            return node.rebuilt(of_list(node.children))
        has_array = any(map(shape_of, node.children))
        return node.rebuilt([visit(child, has_array) for child in node.children])

    return visit(batch, prefers_columns=True)


def cut(batch: Batch, rows: int, start: int, stop: int) -> Any:
    """`rows` is what `rows_of` has found."""

    def of_array(array: Any, has_rows: bool) -> Any:
        return sliced(array, start, stop) if has_rows else array

    return _with_some_rows(batch, rows, of_array, lambda items: items[start:stop])


def picked(batch: Batch, rows: int, places: Sequence[int], trim: Callable[[Any], Any]) -> Any:
    """A copy of the rows at `places`, of dense arrays that are trimmed first."""

    def of_array(array: Any, has_rows: bool) -> Any:
        return take(trim(array), np.array(places)) if has_rows else trim(array)

    return _with_some_rows(batch, rows, of_array, lambda items: [items[place] for place in places])


def take_rows(batch: Batch, indices: Any) -> Any:
    rows = rows_in(batch)

    def pick(leaf: Any) -> Any:
        if is_array(leaf):
            return take(leaf, indices) if leaf.shape[0] == rows else leaf
        return [leaf[index] for index in indices] if is_plain_column(leaf) and len(leaf) == rows else leaf

    return map_leaves(pick, batch)


def repeat_rows(batch: Batch, size: int) -> Any:
    return take_rows(batch, np.arange(size) % rows_in(batch))


def joined(parts: Sequence[Any]) -> Any:
    """One batch on the host, of the rows of several that have one shape."""

    def join(first: Any, *others: Any) -> Any:
        if is_plain_column(first):
            return [value for part in (first, *others) for value in part]
        return concatenate(as_numpy(first), list(map(as_numpy, others))) if is_array(first) else first

    return map_leaves(join, *parts)


def width_of(batch: Batch) -> int:
    """The longest second axis among its arrays."""
    return max((shape[1] or 0 for array in arrays_in(batch) if len(shape := shape_of(array) or ()) > 1), default=0)


def shortened(batch: Batch, kept: slice = slice(None, None, _FEW)) -> Any:
    """The batch with only the `kept` entries along the second axis, in the arrays that are longest there."""
    longest = width_of(batch)
    return map_arrays(lambda array: array[:, kept] if (shape_of(array) or ())[1:2] == (longest,) else array, batch)


def weight_of(batch: Batch) -> int:
    """The values in a batch: a stand-in for the memory that a step takes on it, which needs no look at the device."""
    if isinstance(batch, str | bytes):
        return max(1, len(batch))
    if shape_of(batch) is not None:
        return values_in(batch)
    node = node_of(batch)
    return sum(map(weight_of, node.children)) if node else 1


def nbytes(batch: Batch) -> int:
    return sum(getattr(leaf, "nbytes", None) or sys.getsizeof(leaf) for leaf in leaves(batch))


def are_equal(first: Any, second: Any) -> bool:
    """Compares arrays and plain values. Objects of other kinds count as equal."""
    pairs = itertools.zip_longest(leaves(first), leaves(second))
    plain = (list, tuple, str, bytes, int, float)
    compared = (
        (one, other) for one, other in pairs if isinstance(one, plain) or hasattr(one, "__array__") or other is None
    )
    return all(one is other or _as_bytes(one) == _as_bytes(other) for one, other in compared)


def _as_bytes(leaf: Any) -> object:
    """A form of the array in which NaN equals itself."""
    is_floating = getattr(leaf, "is_floating_point", bool)()  # NumPy has no bfloat16
    array = np.asarray(as_numpy(leaf.double() if is_floating else leaf))
    return array.shape, array.tolist() if array.dtype.hasobject else array.tobytes()
