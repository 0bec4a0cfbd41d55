"""Saves objects, and later puts them back in place.

Containers and plain objects are handled here. Each framework adds a `Saver` for its own kinds of value.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math
import random
import traceback
import types
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from batchfit._core.attributes import declared
from batchfit._core.errors import warn
from batchfit._trial import objects
from batchfit._trial.interrupts import interrupts_deferred
from batchfit._trial.objects import ATOMS, CONTAINERS, Undo
from batchfit._trial.stash import Stash

#: An array or a tensor this large that is no weight or buffer is taken for data, which steps only read.
DATA_BYTES = 64 << 20
#: So many objects are looked into for each attribute of a model. Of a longer container only the list of items is saved.
MOST_OBJECTS = 20_000
#: Of a container that is longer still, only the length is noted.
_MOST_ITEMS = 1_000_000
#: Arrays that are not saved get a checksum, up to this many bytes in all.
_MOST_CHECKED_BYTES = 1 << 30
#: Deeper objects wait for their turn, since Python's stack is short.
_DEEPEST = 40
NOT_PUT_BACK = "batchfit could not put all state back"


@dataclasses.dataclass
class _Allowance:
    """What may still be spent on one attribute."""

    name: str
    objects: float = MOST_OBJECTS
    #: The bytes to save of arrays and tensors, inside something that may be a data set.
    nbytes: float = math.inf


class Watch:
    """Looks on while steps run, so that a value is saved only if one of them is about to change it."""

    #: Watching has a cost of its own, so this much is simply copied.
    COPIED_BYTES = 256 << 20
    #: Smaller values are copied too. BatchNorm's kernels write their statistics without declaring it.
    SMALLEST_BYTES = 1 << 20

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self._bytes_offered = 0

    def is_worth_leaving_out(self, nbytes: int) -> bool:
        if nbytes < self.SMALLEST_BYTES or not self.snapshot.may_watch:
            return False
        self._bytes_offered += nbytes
        return self._bytes_offered > self.COPIED_BYTES

    def start(self) -> None:
        """Begin to look on. Everything has been saved or taken by now."""

    def after_step(self) -> None:
        """Save the values that the step has replaced, which would otherwise stay on the device beside the new."""

    def stop(self) -> bool:
        """Get out of the steps' way, saving what is then unguarded. False if it was not in their way."""
        return False


AnyWatch = TypeVar("AnyWatch", bound=Watch)


class Saver:
    """A framework's part in a snapshot."""

    def save_globals(self, snapshot: Snapshot) -> None:
        """Save the framework's global random generators."""

    def save(self, value: object, snapshot: Snapshot) -> bool:
        """Save `value` if it is one of the framework's, and say whether it was."""
        return False

    def park(self, value: object, snapshot: Snapshot) -> Callable[[], object] | None:
        """Moves an immutable value off the device, and returns how to remake it."""
        return None


class Snapshot:
    """`for_trials` lets it use watches, since trials call `after_step` and stop a watch that is in their way."""

    def __init__(
        self, savers: Sequence[Saver], roots: Iterable[object] = (), generators: bool = True, for_trials: bool = False
    ) -> None:
        self._savers, self.may_watch = savers, for_trials
        roots = list(roots)
        self._roots = set(map(id, roots))
        self._undo: list[Undo] = []
        self._seen: dict[int, object] = {}
        self.exits = contextlib.ExitStack()
        self.stash = self.exits.enter_context(contextlib.closing(Stash()))
        self._watches: dict[object, Any] = {}
        self._allowance, self._depth = _Allowance(""), 0
        self._waiting: list[tuple[object, _Allowance]] = []
        self._unsaved: list[tuple[Callable[[], bool], str]] = []
        self._checked_bytes = 0
        #: Once it has ended: what was changed and could not be put back.
        self.notes: tuple[str, ...] = ()
        if generators:
            self.on_restore(functools.partial(random.setstate, random.getstate()))
            self.on_restore(functools.partial(np.random.set_state, np.random.get_state(legacy=False)))
        try:
            for saver in savers:
                saver.save_globals(self)
            for root in roots:
                self.add(root, is_root=True)
        except BaseException:
            self.exits.close()
            raise

    def on_restore(self, undo: Undo) -> None:
        self._undo.append(undo)

    def watch(self, kind: Callable[[Snapshot], AnyWatch]) -> AnyWatch:
        """This snapshot's one watch of that kind."""
        if kind not in self._watches:
            self._watches[kind] = kind(self)
        return self._watches[kind]

    def after_step(self) -> None:
        for watch in self._watches.values():
            watch.after_step()

    def stop_watching(self) -> bool:
        """Save all that was left for later. False if nothing was being watched."""
        were_on = [watch.stop() for watch in self._watches.values()]
        return any(were_on)

    def is_root(self, value: object) -> bool:
        return id(value) in self._roots

    def has(self, value: object) -> bool:
        return id(value) in self._seen

    def skip(self, value: object) -> None:
        self._seen[id(value)] = value

    def add(self, value: Any, *, is_root: bool = False) -> None:
        if isinstance(value, ATOMS) or id(value) in self._seen:
            return
        if self._depth >= _DEEPEST:
            self._waiting.append((value, self._allowance))
            return
        if is_root or not self._depth:
            name = type(value).__name__
            allowance = _Allowance(name, math.inf) if is_root else _Allowance(name)
        else:
            allowance = self._allowance
        with self._spending(allowance):
            self._add(value, is_root or self.is_root(value))
            while self._depth == 1 and self._waiting:
                waiting, allowance = self._waiting.pop()
                with self._spending(allowance):
                    self.add(waiting)

    @contextlib.contextmanager
    def _spending(self, allowance: _Allowance) -> Iterator[None]:
        outer, self._allowance = self._allowance, allowance
        self._depth += 1
        try:
            yield
        finally:
            self._allowance = outer
            self._depth -= 1

    def _add(self, value: Any, is_root: bool) -> None:
        self.skip(value)
        if any(saver.save(value, self) for saver in self._savers):
            return
        if undo := objects.generator_restorer(value):
            self.on_restore(undo)
        elif isinstance(value, np.ndarray):
            self._add_array(value, is_root)
        elif isinstance(value, (*CONTAINERS, tuple)):
            self._add_container(value, is_root)
        elif is_root:
            self.add_attributes(value)
        elif not objects.holds_state(value):
            del self._seen[id(value)]  # it may yet be named as a root
        else:
            if objects.may_be_data(value):
                self._allowance.nbytes = min(self._allowance.nbytes, DATA_BYTES)
            self.add(getattr(value, "__dict__", None))
            self._add_slots(value)

    def add_attributes(self, owner: object, in_full: bool = False) -> None:
        """Each attribute gets an allowance of its own, so that a large one does not crowd out the others."""
        self._add_slots(owner)
        if not isinstance(attributes := getattr(owner, "__dict__", None), dict) or self.has(attributes):
            return
        self.skip(attributes)
        kept = []
        for name, value in list(attributes.items()):
            with self._spending(_Allowance(f"{type(owner).__name__}.{name}", math.inf if in_full else MOST_OBJECTS)):
                kept.append(self.keep(value))
        self._refill_with(attributes, kept)

    def _refill_with(self, container: Any, kept: list[Callable[[], Any]]) -> None:
        self.on_restore(objects.refiller(container, lambda: [get() for get in kept]))

    def _add_slots(self, owner: object) -> None:
        for slot in objects.slots_of(owner):
            self.on_restore(objects.slot_restorer(owner, slot, self.keep))

    def affords(self, nbytes: int) -> bool:
        """Whether to copy an array or a tensor that is no weight. If so, it is counted."""
        if nbytes >= DATA_BYTES or nbytes > self._allowance.nbytes:
            return False
        self._allowance.nbytes -= nbytes
        return True

    def leave_out(self, what: str, has_changed: Callable[[], bool]) -> None:
        """Notes something too large to save. The user is told if it has changed by the end."""
        self._unsaved.append((has_changed, f"{what} in {self._allowance.name}"))

    def _add_array(self, array: Any, is_root: bool) -> None:
        if not array.flags.writeable:
            return
        if is_root or self.affords(array.nbytes):
            saved = self.stash.keep(array, shares_host=True)
            self.on_restore(lambda: np.copyto(array, saved()))
            return
        is_in_memory = type(array) is np.ndarray and array.flags.c_contiguous and array.dtype.kind in "biufc"
        if self.may_watch and is_in_memory and self._checked_bytes + array.nbytes <= _MOST_CHECKED_BYTES:
            self._checked_bytes += array.nbytes
            checksum = zlib.crc32(array.data)
            self.leave_out(f"a large array of shape {list(array.shape)}", lambda: zlib.crc32(array.data) != checksum)

    def keep(self, value: object) -> Callable[[], Any]:
        """Save a value that something refers to. Returns how to get what that should refer to afterwards."""
        if not isinstance(value, ATOMS):
            for saver in self._savers:
                if remake := saver.park(value, self):
                    return remake
            self.add(value)
        return itertools.repeat(value).__next__  # a third of a lambda's size, and there is one for every attribute

    def _add_container(self, container: Any, is_root: bool) -> None:
        # TensorFlow's tracked dicts are proxies, and its lists keep their items in several attributes.
        container = declared(container, "__wrapped__", container)
        self.add(vars(container) if declared(container, "_storage") is not None else None)
        length, is_tuple = len(container), isinstance(container, tuple)
        if length and (is_root or length <= self._allowance.objects):
            self._allowance.objects -= length
            kept = list(map(self.keep, container if is_tuple else objects.values_of(container)))
            if not is_tuple:
                self._refill_with(container, kept)
        elif length > _MOST_ITEMS:
            self.leave_out(f"a {type(container).__name__} of {length:,} items", lambda: len(container) != length)
        elif not is_tuple:
            self.on_restore(objects.shallow_restorer(container))

    def restore(self) -> None:
        """Put everything back; may be called many times. One part that fails does not stop the others."""
        # An impatient second Ctrl-C must not leave the weights half restored.
        failure = None
        with interrupts_deferred():
            for undo in self._undo:
                try:
                    undo()
                except Exception as error:
                    failure = failure or error
        if failure:
            raise failure

    def __enter__(self) -> Snapshot:
        self.may_watch = False  # what is added from now on is copied
        for watch in self._watches.values():
            watch.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: types.TracebackType | None) -> None:
        try:
            with self.exits:
                self.restore()
                self._report_changes()
        except Exception as failure:
            (error or failure).add_note(f"{NOT_PUT_BACK}: {traceback.format_exception_only(failure)[-1]}")
            if error is None:
                raise
        finally:
            self._undo.clear()
            self._seen.clear()
            self._watches.clear()
            self._unsaved.clear()

    def _report_changes(self) -> None:
        if changed := [what for has_changed, what in self._unsaved if has_changed()]:
            change = f"trial wrote to {changed[0]} that was taken for data and not saved"
            self.notes = (f"a {change}",)
            warn(f"A {change}. Register it as a buffer, or name it in state=.")
