"""What a script may change between two fits of one model: numbers, text and functions, wherever its code reads them."""

import collections
import contextlib
import dataclasses
import enum
import functools
import types
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from batchfit._trial import objects
from batchfit._trial.closures import outer_variables, plain_function
from batchfit._trial.frames import is_users_class, is_users_file

#: A longer container is taken for data.
_MOST_ITEMS = 256
_MOST_OBJECTS = 5_000
_PLAIN = (int, float, str, type(None), np.number, np.bool_, enum.Enum)
_CONTAINERS = (*objects.CONTAINERS, tuple)
_FUNCTIONS = (types.FunctionType, types.MethodType, staticmethod, classmethod, functools.partial)


def _items_of(container: Any) -> Iterator[object]:
    """Iterates through the base class, since a subclass's methods may shuffle, or never end."""
    base: Any = next(base for base in _CONTAINERS if issubclass(type(container), base))
    if base.__len__(container) <= _MOST_ITEMS:
        yield from dict.values(container) if issubclass(base, dict) else base.__iter__(container)


def _read_through(value: Any) -> Iterator[object]:
    kind = type(value)
    if issubclass(kind, _CONTAINERS):
        yield from _items_of(value)
    elif issubclass(kind, type):
        yield from (member for base in filter(is_users_class, value.__mro__) for member in vars(base).values())
    elif kind is types.ModuleType:
        yield from vars(value).values() if is_users_file(vars(value).get("__file__") or "<frozen") else ()
    elif kind is property:
        yield value.fget
    elif kind in _FUNCTIONS:
        function = plain_function(value)
        if hasattr(function, "__code__") and is_users_file(function.__code__.co_filename):
            yield from (function.__defaults__, *(read for read, _ in outer_variables(function)))
        yield from (value.args, value.keywords) if kind is functools.partial else ()
    elif is_users_class(kind) or dataclasses.is_dataclass(kind) or issubclass(kind, objects.BAGS_OF_ATTRIBUTES):
        yield from (kind, *objects.attributes_of(value).values())
        for slot in objects.slots_of(value):
            with contextlib.suppress(AttributeError):  # not assigned yet
                yield slot.__get__(value)


def stamp_of(settings: Sequence[object]) -> int:
    """It holds in this process only. Arrays, and the objects of libraries, are not looked into."""
    found: list[object] = []
    seen: dict[int, object] = {}
    pending = collections.deque(settings)
    while pending and len(seen) < len(settings) + _MOST_OBJECTS:
        if issubclass(type(value := pending.popleft()), _PLAIN):
            found.append(value)
        elif id(value) not in seen:
            seen[id(value)] = value
            found += [id(value)] if callable(value) else []
            pending += _read_through(value)
    return hash(tuple(found))
