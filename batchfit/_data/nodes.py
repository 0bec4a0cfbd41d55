"""Takes one level of a nested value apart, and puts it together again as the same kind of thing."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any, NamedTuple, TypeAlias

#: What a step gets: arrays of any framework, nested in tuples, lists, dicts and dataclasses.
Batch: TypeAlias = Any
#: A list this short may be a batch's columns, of any kinds.
_FEW = 8


class Node(NamedTuple):
    children: list[Any]
    rebuilt: Callable[[list[Any]], Any]
    #: None for a plain list or tuple, whose children have only their places.
    names: list[Any] | None = None


def node_of(value: Any) -> Node | None:
    """None for what is no container."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value) if field.init]
        return _named(names, functools.partial(getattr, value), lambda new: dataclasses.replace(value, **new))
    if isinstance(value, Mapping):
        return _named(list(value), value.__getitem__, functools.partial(_like_mapping, value))
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return Node(list(value), lambda children: type(value)(*children), list(value._fields))
    return Node(list(value), type(value)) if isinstance(value, list | tuple) else None


def _named(names: list[Any], get: Callable[[Any], Any], make: Callable[[dict[Any, Any]], Any]) -> Node:
    return Node(list(map(get, names)), lambda children: make(dict(zip(names, children, strict=True))), names)


def _like_mapping(original: Mapping[Any, Any], items: dict[Any, Any]) -> Any:
    if not isinstance(original, MutableMapping):
        return items
    twin = copy.copy(original)  # a tokenizer's output has methods that the step may call
    twin.update(items)
    return twin


@functools.singledispatch
def shape_of(value: Any) -> tuple[int | None, ...] | None:
    """None for what is no array, and for the length of a ragged axis. Frameworks register what has no `shape`."""
    return tuple(value.shape) if hasattr(value, "shape") and not isinstance(value, type) else None


def holds_plain_values(value: Any) -> bool:
    """As a row of tokens does, which is too long to go through at each step."""
    is_long = isinstance(value, list) and len(value) > _FEW
    return is_long and all(isinstance(item, str | bytes | int | float) for item in (value[0], value[-1]))


def map_arrays(function: Callable[[Any], Any], value: Any) -> Any:
    """Changes those that `arrays_in` lists."""
    if (shape := shape_of(value)) is not None:
        return function(value) if shape else value
    node = None if holds_plain_values(value) else node_of(value)
    return node.rebuilt([map_arrays(function, child) for child in node.children]) if node else value


def arrays_in(value: Any) -> list[Any]:
    """Those that have an axis, in an order that does not depend on a dict's."""
    if (shape := shape_of(value)) is not None:
        return [value] if shape else []
    if holds_plain_values(value) or (node := node_of(value)) is None:
        return []
    named = sorted(zip(map(str, node.names or ()), node.children, strict=False), key=lambda pair: pair[0])
    return [array for child in [child for _, child in named] or node.children for array in arrays_in(child)]
