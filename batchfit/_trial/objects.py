"""Python's own kinds of value: which to look into, and how to put one back without looking at what it holds."""

import argparse
import collections
import contextlib
import dataclasses
import functools
import operator
import random
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from batchfit._trial.frames import is_users_class

Undo = Callable[[], object]
ATOMS = (str, bytes, int, float, complex, bool, type(None), type, types.FunctionType, types.ModuleType)
CONTAINERS = (collections.OrderedDict, dict, list, set, collections.deque)
BAGS_OF_ATTRIBUTES = (types.SimpleNamespace, argparse.Namespace, collections.UserDict, collections.UserList)


def holds_state(value: object) -> bool:
    """Whether to look inside an object that was not named as state, but hangs on something that was.

    Other objects of libraries are left alone: putting back a logger, a queue or a connection would break it.
    """
    kind = type(value)
    return _is_made_of_state(kind) or (_is_plain(kind) and not (may_be_data(value) and reads_a_stream(value)))


def is_stateful_class(kind: type) -> bool:
    """Whether to look inside its objects, where there is no time for any that may be data."""
    return _is_made_of_state(kind) or (_is_plain(kind) and not _may_hold_data(kind))


def _is_made_of_state(kind: type) -> bool:
    return hasattr(kind, "state_dict") or issubclass(kind, BAGS_OF_ATTRIBUTES)


def _is_plain(kind: type) -> bool:
    return is_users_class(kind) or dataclasses.is_dataclass(kind)


def _may_hold_data(kind: type) -> bool:
    return not hasattr(kind, "state_dict") and (hasattr(kind, "__getitem__") or hasattr(kind, "__iter__"))


def may_be_data(value: object) -> bool:
    """A replay buffer and a data set look alike."""
    return _may_hold_data(type(value))


def reads_a_stream(value: object) -> bool:
    """The stream cannot be put back, and the object's cursor and buffer must go on agreeing with it."""
    return any(isinstance(attribute, Iterator) for attribute in getattr(value, "__dict__", {}).values())


def attributes_of(value: object) -> dict[str, Any]:
    """Asked of the object itself, since a proxy may answer for another, or load something to answer."""
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):
        return {}
    return attributes if type(attributes) is dict else {}


def slots_of(value: object) -> list[Any]:
    """The descriptors of the attributes that are not in its `__dict__`."""
    members = (member for kind in type(value).__mro__ if "__slots__" in vars(kind) for member in vars(kind).values())
    return [member for member in members if isinstance(member, types.MemberDescriptorType)]


def slot_restorer(owner: object, slot: Any, keep: Callable[[object], Callable[[], Any]]) -> Undo:
    def empty() -> None:
        with contextlib.suppress(AttributeError):
            slot.__delete__(owner)

    try:
        kept = keep(slot.__get__(owner))
    except AttributeError:
        return empty
    return lambda: slot.__set__(owner, kept())


def generator_restorer(value: object) -> Undo | None:
    """None for what is no random generator of Python's or NumPy's."""
    if isinstance(value, np.random.Generator):
        return functools.partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    if isinstance(value, np.random.RandomState):
        return functools.partial(value.set_state, value.get_state(legacy=False))
    return functools.partial(value.setstate, value.getstate()) if type(value) is random.Random else None


def _base_of(container: object) -> Any:
    """Subclasses react to being read and filled (tracking, reference counts), so the base class does both."""
    return next(kind for kind in CONTAINERS if isinstance(container, kind))


def values_of(container: Any) -> list[Any]:
    return list(_base_of(container).values(container) if isinstance(container, dict) else container)


def _are_the_same(now: Sequence[object], before: Sequence[object]) -> bool:
    return len(now) == len(before) and all(map(operator.is_, now, before))


def fill(container: Any, items: Any) -> None:
    """`items` is a dict for a dict, and otherwise a list."""
    base = _base_of(container)
    if not isinstance(items, dict):
        base.clear(container)
        (base.update if base is set else base.extend)(container, items)
        return
    if not _are_the_same(list(container), list(items)):
        base.clear(container)
    for key, value in items.items():
        base.__setitem__(container, key, value)


def refiller(container: Any, get_values: Callable[[], list[Any]]) -> Undo:
    """A function that gives a container its present keys again, with those values."""
    keys = list(container) if isinstance(container, dict) else None

    def refill() -> None:
        values = get_values()
        has_its_keys = keys is None or _are_the_same(list(container), keys)
        if not (has_its_keys and _are_the_same(values_of(container), values)):
            fill(container, values if keys is None else dict(zip(keys, values, strict=True)))

    return refill


def shallow_restorer(container: Any) -> Undo:
    """Undoes adding, removing and replacing items, but no change inside one."""
    if not (values := values_of(container)):  # as a dozen of each torch module are
        return types.MethodType(_base_of(container).clear, container)
    return refiller(container, lambda: values)


def array_restorer(array: Any) -> Undo:
    """Copies a small array. One that has not changed is not written back, so it may be read-only."""
    saved = array.copy()
    return lambda: array.tobytes() == saved.tobytes() or np.copyto(array, saved)
