"""A whole data set that comes as arrays, lists or frames, in tuples and dicts."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from batchfit._core.errors import InputError
from batchfit._data.batches import rows_in
from batchfit._data.nodes import is_array, leaves, like_mapping


def as_arrays(columns: Any, name: str) -> Any:
    """Lists and pandas objects as arrays, in the tuples and dicts that they came in."""
    if isinstance(columns, Mapping):
        arrays = {key: as_arrays(value, f"{name}[{key!r}]") for key, value in columns.items()}
        return like_mapping(columns, arrays) if isinstance(columns, dict) else arrays  # any other may be a file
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
