"""Saves JAX's arrays. They cannot be written, so what refers to them is pointed at new ones."""

import collections
import sys
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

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


def _is_nnx(value: object) -> bool:
    """flax's NNX objects are pytrees, but a step changes them in place."""
    return any(kind.__module__.startswith("flax.nnx") for kind in type(value).__mro__)


def nnx_variables(value: object) -> dict[str, Any]:
    if not _is_nnx(value):
        return {}
    nnx = sys.modules["flax.nnx"]
    return {".".join(map(str, path)): node for path, node in nnx.iter_graph(value) if isinstance(node, nnx.Variable)}


def value_of(variable: Any) -> Any:
    """The variable's value, read without its hooks. The name for that differs between flax's releases."""
    return variable.get_raw_value() if hasattr(type(variable), "get_raw_value") else variable.raw_value


def _save_variable(variable: Any, snapshot: Snapshot) -> None:
    saved = snapshot.keep(value_of(variable))
    set_value = getattr(type(variable), "set_raw_value", lambda owner, value: setattr(owner, "raw_value", value))
    snapshot.on_restore(lambda: set_value(variable, saved()))


class JaxSaver(Saver):
    def save(self, value: object, snapshot: Snapshot) -> bool:
        if variables := nnx_variables(value):
            for variable in variables.values():
                _save_variable(variable, snapshot)
            return True
        return isinstance(value, jax.Array)

    def park(self, value: object, snapshot: Snapshot) -> Callable[[], object] | None:
        if isinstance(value, jax.Array):
            return None if value.is_deleted() else park_array(value, snapshot)
        if _is_mutable(value) or _is_nnx(value) or (isinstance(value, tuple) and len(value) > MOST_OBJECTS):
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
