"""The numbers and names that a model's code reads outside itself, which a script may change between two fits."""

import collections
import functools
import types
from collections.abc import Iterable
from typing import Any

from batchfit._data.nodes import leaves
from batchfit._trial import objects
from batchfit._trial.closures import outer_variables, plain_function
from batchfit._trial.frames import is_users_class, is_users_file

#: A longer container is taken for data.
_MOST_ITEMS = 256
_MOST_OBJECTS = 5_000
_PLAIN = (bool, int, float, str, type(None))


def _read_through(value: Any) -> Iterable[object]:
    kind = type(value)
    if issubclass(kind, (*objects.CONTAINERS, tuple)):
        return () if len(value) > _MOST_ITEMS else dict.values(value) if isinstance(value, dict) else value
    if issubclass(kind, type):
        return [member for base in filter(is_users_class, value.__mro__) for member in vars(base).values()]
    if kind is types.ModuleType:
        return vars(value).values() if is_users_file(vars(value).get("__file__") or "<frozen") else ()
    if kind is property:
        return [value.fget]
    if kind in (types.FunctionType, types.MethodType, staticmethod, classmethod, functools.partial):
        code = getattr(plain_function(value), "__code__", None)
        return [read for read, _ in outer_variables(value)] if code and is_users_file(code.co_filename) else ()
    return [kind, *getattr(value, "__dict__", {}).values()] if objects.is_stateful_class(kind) else ()


def values_read_by(settings: object) -> list[object]:
    """For the classes and functions in `settings`: globals, class attributes, and the entries of a configuration."""
    found: list[object] = []
    seen: dict[int, object] = {}
    pending = collections.deque[object](filter(callable, leaves(settings, callable)))
    while pending and len(seen) < _MOST_OBJECTS:
        if type(value := pending.popleft()) in _PLAIN:
            found.append(value)
        elif id(value) not in seen:
            seen[id(value)] = value
            pending += _read_through(value)
    return found
