"""Saves what reading a data pipeline changes: its random generators, cursors and counters, but not its rows."""

import collections
import gc
import itertools
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from batchfit._trial import objects
from batchfit._trial.closures import outer_variables
from batchfit._trial.frames import is_users_class, is_users_file
from batchfit._trial.snapshot import Snapshot

#: The objects nearest to the pipeline are looked at, and of a long container only the first items.
_MOST_OBJECTS, _ITEMS_OF_A_CONTAINER = 5_000, 64
#: Orders and caches are saved up to this many bytes in all.
_MOST_BYTES = 16 << 20
_BYTES_PER_REFERENCE = 8
_LEADS_NOWHERE = (str, bytes, int, float, type(None), type, types.ModuleType, types.CodeType, types.FrameType)


def _referents(value: Any) -> Iterable[object]:
    if issubclass(type(value), (*objects.CONTAINERS, tuple)):
        return itertools.islice(dict.values(value) if isinstance(value, dict) else value, _ITEMS_OF_A_CONTAINER)
    if type(value) is types.FunctionType:
        is_users = is_users_file(value.__code__.co_filename)
        outer = [variable for variable, _ in outer_variables(value)] if is_users else [value.__closure__]
        return [*outer, value.__defaults__, value.__kwdefaults__]
    if is_users_class(type(value)):  # its methods may draw from a generator of the class or the module
        return [*getattr(value, "__dict__", {}).values(), *gc.get_referents(value), *vars(type(value)).values()]
    return gc.get_referents(value)


def _nearest_first(source: object) -> Iterator[object]:
    seen, pending = {id(source): source}, collections.deque([source])
    while pending:
        yield (value := pending.popleft())
        for referent in _referents(value) if len(seen) < _MOST_OBJECTS else ():
            if not issubclass(type(referent), _LEADS_NOWHERE) and id(referent) not in seen:
                seen[id(referent)] = referent
                pending.append(referent)


def save_pipeline(source: object, snapshot: Snapshot) -> None:
    bytes_left = _MOST_BYTES
    for value in _nearest_first(source):
        kind = type(value)
        if not is_users_class(kind):
            if "Generator" in kind.__name__ or kind.__name__ in ("Random", "RandomState"):
                snapshot.add(value)
            continue
        attributes = getattr(value, "__dict__", None)
        if attributes is None or snapshot.has(value) or objects.reads_a_stream(value):
            continue
        snapshot.on_restore(objects.shallow_restorer(attributes))
        for attribute in attributes.values():
            is_array, is_container = type(attribute) is np.ndarray, type(attribute) in objects.CONTAINERS
            if not (is_array or is_container) or snapshot.has(attribute):
                continue
            if (nbytes := attribute.nbytes if is_array else _BYTES_PER_REFERENCE * len(attribute)) <= bytes_left:
                bytes_left -= nbytes
                snapshot.on_restore(
                    objects.array_restorer(attribute) if is_array else objects.shallow_restorer(attribute)
                )
