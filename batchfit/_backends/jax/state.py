"""Saves JAX's arrays. They cannot be written, so what refers to them is pointed at new ones."""

import collections
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from batchfit._core.errors import InputError
from batchfit._trial.snapshot import MOST_OBJECTS, Saver, Snapshot


def _is_mutable(value: object) -> bool:
    return isinstance(value, dict | list | collections.deque)


def park_array(array: Any, snapshot: Snapshot) -> Callable[[], Any]:
    """A step may donate the array, which deletes it; and holding on to it would take device memory."""
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        data, implementation = park_array(jax.random.key_data(array), snapshot), jax.random.key_impl(array)
        return lambda: jax.random.wrap_key_data(data(), impl=implementation)
    if array.weak_type and not array.ndim:
        number = array.item()
        return lambda: jax.numpy.asarray(number)
    # NumPy's view of a CPU array would pin the buffer, and with it prevent donation.
    on_cpu = next(iter(array.devices())).platform == "cpu"
    read = snapshot.stash.keep(np.asarray(array.copy()), shares_host=on_cpu)
    sharding = array.sharding if array.committed else None
    return lambda: jax.device_put(np.array(read()), sharding)


class JaxSaver(Saver):
    def save(self, value: object, snapshot: Snapshot) -> bool:
        if any(kind.__module__.startswith("flax.nnx") for kind in type(value).__mro__):
            raise InputError(
                f"batchfit cannot put a flax.nnx {type(value).__name__} back. Keep the state from nnx.split() "
                "in a dict that the step updates, and pass that dict in state=."
            )
        return isinstance(value, jax.Array)

    def park(self, value: object, snapshot: Snapshot) -> Callable[[], object] | None:
        if isinstance(value, jax.Array):
            return None if value.is_deleted() else park_array(value, snapshot)
        if _is_mutable(value) or (isinstance(value, tuple) and len(value) > MOST_OBJECTS):
            return None
        children, structure = jax.tree_util.tree_flatten(value, is_leaf=lambda node: node is not value)
        if jax.tree_util.treedef_is_leaf(structure) or not arrays_in(value):
            return None
        kept = [snapshot.keep(child) for child in children]
        return lambda: structure.unflatten([get() for get in kept])


def arrays_in(tree: object) -> list[Any]:
    try:
        return [leaf for leaf in jax.tree_util.tree_leaves(tree) if isinstance(leaf, jax.Array)]
    except (TypeError, ValueError):  # a dict whose keys do not sort is nobody's pytree
        return []
