"""What is done to a single array of any framework. A backend registers the types that need another way."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from batchfit._data.nodes import shape_of


@functools.singledispatch
def take(array: Any, indices: Any) -> Any:
    if hasattr(array, "iloc"):
        return array.iloc[indices]
    return array.tocsr()[indices] if hasattr(array, "tocsr") else array[indices]


@functools.singledispatch
def sliced(array: Any, start: int, stop: int) -> Any:
    return array[start:stop]


@functools.singledispatch
def concatenate(array: Any, others: Sequence[Any], axis: int = 0) -> Any:
    return np.concatenate([array, *others], axis)


@functools.singledispatch
def values_in(array: Any) -> int:
    return math.prod(length or 1 for length in shape_of(array) or ())


def as_numpy(leaf: Any) -> Any:
    """The array as Keras would feed it. Ragged and sparse tensors, and what is no array, stay as they are."""
    if not hasattr(leaf, "shape") or hasattr(leaf, "bounding_shape") or hasattr(leaf, "dense_shape"):
        return leaf
    if hasattr(leaf, "iloc"):
        rows = leaf.to_numpy().reshape(len(leaf), -1)
        return rows.astype(float) if rows.dtype == object and not isinstance(rows.flat[0], str) else rows
    if hasattr(leaf, "toarray"):
        return leaf.toarray()
    return np.asarray(leaf.detach().cpu() if hasattr(leaf, "detach") else leaf)
