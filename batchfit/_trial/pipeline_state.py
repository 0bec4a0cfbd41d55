"""Saves what reading a data pipeline changes: its random generators, cursors and counters.

An object is put back whole or not at all. A flag that went back without the rows that it describes would corrupt them.
"""

import collections
import functools
import gc
import itertools
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from batchfit._trial import objects
from batchfit._trial.closures import outer_variables
from batchfit._trial.frames import is_users_class, is_users_file
from batchfit._trial.objects import Undo
from batchfit._trial.snapshot import Snapshot

#: The objects nearest to the pipeline are looked at, and of a long container only the first items.
_MOST_OBJECTS, _ITEMS_OF_A_CONTAINER = 5_000, 64
#: An object that holds more than this keeps what reading it has changed, but for its generators.
_MOST_ITEMS, _MOST_BYTES = 20_000, 16 << 20
#: These hold orders and no rows, so their own attributes can be put back whatever else they hold.
_SAMPLERS = ("sampler", "batch_sampler")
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


def _is_generator(value: object) -> bool:
    name = type(value).__name__
    return not is_users_class(type(value)) and ("Generator" in name or name in ("Random", "RandomState"))


def _forget_new_generators(attributes: dict[str, Any], unset: list[str]) -> None:
    """Generators that are made on first use start from their seed again."""
    attributes.update({name: None for name in unset if _is_generator(attributes.get(name))})


class _Copier:
    """Saves objects with all that they hold, while its allowance lasts."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot, self._items_left, self._bytes_left = snapshot, _MOST_ITEMS, _MOST_BYTES
        self._saved: set[int] = set()

    def restorer(self, root: object) -> Undo | None:
        """None if it holds too much."""
        undos: list[Undo] = []
        tensors, seen, pending = [], set[int](), [root]
        items, nbytes = self._items_left, self._bytes_left
        while pending:
            value: Any = pending.pop()
            kind = type(value)
            if issubclass(kind, objects.ATOMS) or self._snapshot.has(value):
                continue
            if id(value) in seen or id(value) in self._saved:
                continue
            seen.add(id(value))
            if issubclass(kind, (*objects.CONTAINERS, tuple)):
                if (items := items - len(value)) < 0:
                    return None
                pending += value.values() if isinstance(value, dict) else value
                undos += [] if isinstance(value, tuple) else [objects.shallow_restorer(value)]
            elif kind is np.ndarray and not value.dtype.hasobject and (nbytes := nbytes - value.nbytes) >= 0:
                undos.append(objects.array_restorer(value))
            elif hasattr(kind, "_version") and hasattr(kind, "is_inference"):  # a tensor, which counts its writes
                tensors += [] if value.is_inference() else [(value, value._version)]
            elif hasattr(kind, "__array__") and not issubclass(kind, np.generic):
                return None
            elif is_users_class(kind):
                if objects.reads_a_stream(value):
                    return None
                pending.append(objects.attributes_of(value))
        self._items_left, self._bytes_left = items, nbytes
        self._saved |= seen

        def restore() -> None:
            if all(tensor._version == version for tensor, version in tensors):
                for undo in undos:
                    undo()

        return restore


def _save_orders(sampler: object, snapshot: Snapshot) -> None:
    snapshot.on_restore(objects.shallow_restorer(vars(sampler)))
    for order in vars(sampler).values():
        if type(order) is np.ndarray and order.nbytes <= _MOST_BYTES:
            snapshot.on_restore(objects.array_restorer(order))
        elif type(order) in objects.CONTAINERS and len(order) <= _MOST_BYTES // _BYTES_PER_REFERENCE:
            snapshot.on_restore(objects.shallow_restorer(order))


def save_pipeline(source: object, snapshot: Snapshot) -> None:
    copier, samplers = _Copier(snapshot), set[int]()
    for value in _nearest_first(source):
        if _is_generator(value):
            snapshot.add(value)
        if not (attributes := objects.attributes_of(value)) or snapshot.has(value):
            continue
        samplers |= {id(attributes[name]) for name in _SAMPLERS if name in attributes}
        if unset := [name for name, attribute in attributes.items() if attribute is None]:
            snapshot.on_restore(functools.partial(_forget_new_generators, attributes, unset))
        if not is_users_class(type(value)) or objects.reads_a_stream(value):
            continue
        if id(value) in samplers:
            _save_orders(value, snapshot)
        elif undo := copier.restorer(value):
            snapshot.on_restore(undo)
