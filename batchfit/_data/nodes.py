"""The one way through a nested batch or output.

A pytree library would take a dataclass, a tokenizer's output and any other subclass of a dict for a leaf.
"""

import collections
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from typing import Any, NamedTuple, TypeAlias

from batchfit._core.attributes import declared

#: What a step gets: arrays of any framework, nested in tuples, lists, dicts and dataclasses.
Batch: TypeAlias = Any
#: A batch's columns may be of any kinds, and are no more than this.
_MOST_COLUMNS = 8
_PLAIN = (str, bytes, int, float)


class Node(NamedTuple):
    children: list[Any]
    rebuilt: Callable[[list[Any]], Any]
    #: None for a plain list or tuple, whose children have only their places.
    names: list[Any] | None = None


def node_of(value: Any) -> Node | None:
    """None for what is no container. The order of the children does not depend on a dict's."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value) if field.init]
        return _named(names, functools.partial(getattr, value), lambda new: dataclasses.replace(value, **new))
    if isinstance(value, Mapping):
        return _named(sorted(value, key=str), value.__getitem__, functools.partial(like_mapping, value))
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return Node(list(value), lambda children: type(value)(*children), list(value._fields))
    return Node(list(value), type(value)) if isinstance(value, list | tuple | collections.deque) else None


def _named(names: list[Any], get: Callable[[Any], Any], make: Callable[[dict[Any, Any]], Any]) -> Node:
    return Node(list(map(get, names)), lambda children: make(dict(zip(names, children, strict=True))), names)


def like_mapping(original: Mapping[Any, Any], items: dict[Any, Any]) -> Any:
    if not isinstance(original, MutableMapping):
        return {**original, **items}
    twin = copy.copy(original)  # a tokenizer's output has methods that the step may call
    twin.update(items)
    attributes = declared(twin, "__dict__", {})  # which may mirror the items
    attributes |= {key: item for key, item in items.items() if key in attributes and attributes[key] is original[key]}
    return twin


@functools.singledispatch
def shape_of(value: Any) -> tuple[int | None, ...] | None:
    """None for what is no array, and for the length of a ragged axis. Frameworks register what has no `shape`."""
    has_shape = not isinstance(value, type | dict) and hasattr(value, "shape")  # a dict may give its keys as attributes
    return tuple(value.shape) if has_shape else None


def is_array(value: Any) -> bool:
    """Whether it has at least one axis."""
    return bool(shape_of(value))


def is_plain_column(value: Any) -> bool:
    """A list of strings or numbers: one for each row, or the tokens of one row. It is too long to go through."""
    if not (isinstance(value, list | tuple) and value and isinstance(value[0], _PLAIN)):
        return False
    others = (item for item in (*value[:_MOST_COLUMNS], value[-1]) if not isinstance(item, _PLAIN))
    return not any(shape_of(item) is not None or node_of(item) for item in others)


def _stays_whole(value: Any) -> bool:
    """The constructor of a list's or a tuple's subclass may take anything."""
    is_subclass = isinstance(value, list | tuple) and hasattr(value, "__dict__") and not hasattr(value, "_fields")
    return is_subclass or is_plain_column(value)


def is_array_or_column(value: Any) -> bool:
    """An `is_leaf` that keeps whole an array that is also a container, such as a `TensorDict`."""
    return shape_of(value) is not None or is_plain_column(value)


def leaves(value: Any, is_leaf: Callable[[Any], bool] = _stays_whole) -> list[Any]:
    """All but None, in the order in which `map_leaves` meets them."""
    if is_leaf(value) or (node := node_of(value)) is None:
        return [] if value is None else [value]
    return [leaf for child in node.children for leaf in leaves(child, is_leaf)]


def map_leaves(
    function: Callable[..., Any], value: Any, *others: Any, is_leaf: Callable[[Any], bool] = _stays_whole
) -> Any:
    """`function` gets each leaf of `value`, and the leaf at the same place in each of `others`."""
    if is_leaf(value) or (node := node_of(value)) is None:
        return None if value is None else function(value, *others)
    groups = zip(node.children, *(_children_like(node, other) for other in others), strict=True)
    return node.rebuilt([map_leaves(function, *group, is_leaf=is_leaf) for group in groups])


def _children_like(node: Node, other: Any) -> list[Any]:
    found = node_of(other)
    if found is None or set(found.names or ()) != set(node.names or ()):
        raise ValueError("The batches differ in their structure.")
    by_name = dict(zip(found.names or (), found.children, strict=False))
    return [by_name[name] for name in node.names] if node.names else found.children


def arrays_in(value: Any) -> list[Any]:
    return list(filter(is_array, leaves(value, is_array_or_column)))


def map_arrays(function: Callable[[Any], Any], value: Any) -> Any:
    return map_leaves(lambda leaf: function(leaf) if is_array(leaf) else leaf, value, is_leaf=is_array_or_column)


def with_arrays(value: Any, arrays: Iterable[Any]) -> Any:
    """`value` with `arrays` in the places of `arrays_in(value)`, even where one array stood in two."""
    remaining = iter(arrays)
    return map_arrays(lambda _: next(remaining), value)
