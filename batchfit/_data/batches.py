"""Nested batches of any framework's arrays: counting, measuring and repeating their rows."""

import copy
import dataclasses
import functools
import itertools
import sys
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import optree

from batchfit._core.errors import InputError
from batchfit._data.nodes import Batch

#: No framework indexes more rows than this.
LARGEST_BATCH = 2**31 - 1
ARGUMENT_FOR_A_BATCH = {"training": "sample=", "validation": "val_data="}


def is_array(value: object) -> bool:
    return hasattr(value, "shape") and len(value.shape) > 0


def _is_plain_column(value: object) -> bool:
    """A list of strings or numbers: one for each row, or the tokens of one row."""
    return isinstance(value, list | tuple) and len(value) > 0 and isinstance(value[0], str | bytes | int | float)


def has_columns(batch: Batch) -> bool:
    return any(is_array(leaf) or _is_plain_column(leaf) for leaf in leaves(batch))


def map_leaves(function: Callable[[Any], Any], batch: Batch) -> Any:
    def visit(leaf: Any) -> Any:
        if isinstance(leaf, Mapping):  # Hugging Face's BatchEncoding and the like
            mapped = copy.copy(leaf) if isinstance(leaf, MutableMapping) else {}
            mapped.update({key: map_leaves(function, value) for key, value in leaf.items()})
            return mapped
        if dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            names = [field.name for field in dataclasses.fields(leaf) if field.init]
            return dataclasses.replace(leaf, **{name: map_leaves(function, getattr(leaf, name)) for name in names})
        return function(leaf)

    def is_leaf(value: Any) -> bool:
        return _is_plain_column(value) and not any(map(is_array, value))

    return optree.tree_map(visit, batch, is_leaf=is_leaf)


def leaves(batch: Batch) -> list[Any]:
    found: list[Any] = []

    def collect(leaf: Any) -> Any:
        found.append(leaf)
        return leaf

    map_leaves(collect, batch)
    return found


def rows_in(batch: Batch, name: str = "the batch") -> int:
    """The length of the first axis that most of the batch's arrays share."""
    found = leaves(batch)
    lengths = [int(leaf.shape[0]) for leaf in found if is_array(leaf)]
    lengths = lengths or [len(leaf) for leaf in found if _is_plain_column(leaf)]
    if not lengths:
        raise InputError(f"There is no array in {name} ({type(batch).__name__}). Pass arrays or tensors, rows first.")
    if not (rows := max(lengths, key=lengths.count)):
        raise InputError(f"There are no rows in {name}. Pass at least one.")
    return rows


def as_arrays(columns: Any, name: str) -> Any:
    """Lists and pandas objects as arrays, in the tuples and dicts that they came in."""
    if isinstance(columns, Mapping):
        return {key: as_arrays(value, f"{name}[{key!r}]") for key, value in columns.items()}
    if hasattr(columns, "iloc"):
        return columns.to_numpy()
    if isinstance(columns, tuple) or (isinstance(columns, list) and is_list_of_columns(columns)):
        parts = [as_arrays(value, f"{name}[{index}]") for index, value in enumerate(columns)]
        return type(columns)(*parts) if hasattr(columns, "_fields") else type(columns)(parts)
    if isinstance(columns, list) and not (columns and isinstance(columns[0], str | bytes)):
        try:
            return np.asarray(columns)
        except ValueError:
            raise InputError(
                f"The rows of {name} differ in length, and batchfit cannot know how you pad them. "
                "Pad them, or pass the loader or pipeline that does."
            ) from None
    return columns


def as_numpy(leaf: Any) -> Any:
    """As Keras would feed it. Ragged and sparse tensors, and what is no array, stay as they are."""
    if not hasattr(leaf, "shape") or hasattr(leaf, "bounding_shape") or hasattr(leaf, "dense_shape"):
        return leaf
    if hasattr(leaf, "iloc"):
        rows = leaf.to_numpy().reshape(len(leaf), -1)
        return rows.astype(float) if rows.dtype == object and not isinstance(rows.flat[0], str) else rows
    if hasattr(leaf, "toarray"):
        return leaf.toarray()
    return np.asarray(leaf.detach().cpu() if hasattr(leaf, "detach") else leaf)


def is_list_of_columns(values: list[Any]) -> bool:
    """Whether a list is `[inputs, targets]`, as loaders yield, rather than a list of rows."""
    values = [value for value in values if value is not None]  # an input or a target that is left out
    return (
        0 < len(values) <= 4
        and all(is_array(value) or isinstance(value, Mapping) for value in values)
        and any(map(is_array, values))
        and len({rows_in(value) for value in values}) == 1
    )


def count_rows(columns: Any, name: str) -> int:
    """The rows of a whole data set, whose arrays must agree on it."""
    lengths = sorted({int(leaf.shape[0]) for leaf in leaves(columns) if is_array(leaf)})
    if len(lengths) > 1:
        raise InputError(f"The arrays in {name} have different numbers of rows: {lengths}. Give each the same.")
    return rows_in(columns, name)


@functools.singledispatch
def take(array: Any, indices: Any) -> Any:
    """Rows of an array, in its own framework. Frameworks that index another way register their types."""
    if hasattr(array, "iloc"):
        return array.iloc[indices]
    return array.tocsr()[indices] if hasattr(array, "tocsr") else array[indices]


@functools.singledispatch
def concatenate(array: Any, others: Any) -> Any:
    """Frameworks register the types that NumPy does not have."""
    return np.concatenate([as_numpy(part) for part in (array, *others)])


def joined(parts: Sequence[Any]) -> Any:
    """One batch of the rows of several, which must have one shape."""
    columns = zip(*map(leaves, parts), strict=True)

    def join(_: Any) -> Any:
        first, *others = next(columns)
        if _is_plain_column(first):
            return [value for part in (first, *others) for value in part]
        return concatenate(first, others) if is_array(first) else first

    return map_leaves(join, parts[0])


def take_rows(batch: Batch, indices: Any) -> Any:
    rows = rows_in(batch)

    def pick(leaf: Any) -> Any:
        if is_array(leaf):
            return take(leaf, indices) if leaf.shape[0] == rows else leaf
        if _is_plain_column(leaf) and len(leaf) == rows:
            return [leaf[index] for index in indices]
        return leaf

    return map_leaves(pick, batch)


def repeat_rows(batch: Batch, size: int) -> Any:
    return take_rows(batch, np.arange(size) % rows_in(batch))


def nbytes(batch: Batch) -> int:
    return sum(getattr(leaf, "nbytes", None) or sys.getsizeof(leaf) for leaf in leaves(batch))


def are_equal(first: Any, second: Any) -> bool:
    """As far as can be told: objects that are neither arrays nor plain values count as equal."""
    pairs = itertools.zip_longest(leaves(first), leaves(second))
    plain = (list, tuple, str, bytes, int, float)
    compared = (
        (one, other) for one, other in pairs if isinstance(one, plain) or hasattr(one, "__array__") or other is None
    )
    return all(one is other or _as_bytes(one) == _as_bytes(other) for one, other in compared)


def _as_bytes(leaf: Any) -> object:
    """So that NaN equals itself."""
    is_floating = getattr(leaf, "is_floating_point", bool)()  # NumPy has no bfloat16
    array = np.asarray(as_numpy(leaf.double() if is_floating else leaf))
    return array.shape, array.tolist() if array.dtype.hasobject else array.tobytes()
