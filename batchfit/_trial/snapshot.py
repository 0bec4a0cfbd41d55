"""Saves objects, and later puts them back in place.

Containers and plain objects are handled here. Each framework adds a `Saver` for its own kinds of value.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import random
import signal
import threading
import traceback
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from batchfit._trial.frames import is_users_class
from batchfit._trial.stash import Stash

Undo = Callable[[], object]
_ATOMS = (str, bytes, int, float, complex, bool, type(None), type, types.FunctionType, types.ModuleType)
#: An array or a tensor this large that is no weight or buffer is taken for data, which steps only read.
DATA_BYTES = 64 << 20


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
        """For an immutable value that holds device memory: move it off, and return how to remake it."""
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
        if isinstance(value, _ATOMS) or id(value) in self._seen:
            return
        self.skip(value)
        if any(saver.save(value, self) for saver in self._savers) or self._add_generator(value):
            return
        if isinstance(value, np.ndarray):
            if value.flags.writeable and (self.is_root(value) or value.nbytes < DATA_BYTES):
                saved = self.stash.keep(value, shares_host=True)
                self.on_restore(lambda: np.copyto(value, saved()))
        elif isinstance(value, dict | list | set | collections.deque):
            self._add_container(value)
        elif isinstance(value, tuple):
            for item in value:
                self.add(item)
        elif hasattr(value, "__dict__") and (is_root or self.is_root(value) or holds_state(value)):
            self.add(vars(value))
        else:
            del self._seen[id(value)]  # it may yet be named as a root

    def add_generators_of(self, holder: object, depth: int = 3) -> None:
        """Save only the random generators among the attributes of something too large to copy."""
        for value in getattr(holder, "__dict__", {}).values():
            if "Generator" in type(value).__name__ or isinstance(value, random.Random | np.random.RandomState):
                self.add(value)
            elif depth and not isinstance(value, _ATOMS):
                self.add_generators_of(value, depth - 1)

    def _add_generator(self, value: object) -> bool:
        if isinstance(value, np.random.Generator):
            bits = value.bit_generator
            self.on_restore(functools.partial(setattr, bits, "state", bits.state))
        elif isinstance(value, np.random.RandomState):
            self.on_restore(functools.partial(value.set_state, value.get_state(legacy=False)))
        elif type(value) is random.Random:
            self.on_restore(functools.partial(value.setstate, value.getstate()))
        else:
            return False
        return True

    def keep(self, value: object) -> Callable[[], Any]:
        """Save a value that something refers to. Returns how to get what that should refer to afterwards."""
        if not isinstance(value, _ATOMS):
            for saver in self._savers:
                if remake := saver.park(value, self):
                    return remake
            self.add(value)
        return lambda: value

    def _add_container(self, container: Any) -> None:
        # TensorFlow's tracked dicts are proxies, and its lists keep their items in several attributes.
        container = getattr(container, "__wrapped__", container)
        self.add(vars(container) if hasattr(container, "_storage") else None)
        # Subclasses react to being filled (tracking, reference counts), so the base class does it.
        kinds = (collections.OrderedDict, dict, list, set, collections.deque)
        base: Any = next(kind for kind in kinds if isinstance(container, kind))
        keys = list(container) if isinstance(container, dict) else None
        kept = [self.keep(value) for value in (base.values(container) if keys is not None else container)]

        def refill() -> None:
            values = [get() for get in kept]
            if keys is None:
                base.clear(container)
                (base.update if base is set else base.extend)(container, values)
                return
            if list(container) != keys:
                base.clear(container)
            for key, value in zip(keys, values, strict=True):
                base.__setitem__(container, key, value)

        self.on_restore(refill)

    def restore(self) -> None:
        """Put everything back; may be called many times. One part that fails does not stop the others."""
        with _interrupts_deferred(), contextlib.ExitStack() as stack:
            for undo in reversed(self._undo):
                stack.callback(undo)

    def __enter__(self) -> Snapshot:
        self.may_watch = False  # what is added from now on is copied
        for watch in self._watches.values():
            watch.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: types.TracebackType | None) -> None:
        try:
            with self.exits:
                self.restore()
        except Exception as failure:
            if error is None:
                raise
            error.add_note(f"batchfit could not put all state back: {traceback.format_exception_only(failure)[-1]}")
        finally:
            self._undo.clear()
            self._seen.clear()
            self._watches.clear()


def holds_state(value: object) -> bool:
    """Whether to look inside an object that was not named as state, but hangs on something that was."""
    kind = type(value)
    if hasattr(kind, "state_dict") or kind is types.SimpleNamespace:
        return True
    return is_users_class(kind) and not (hasattr(kind, "__getitem__") or hasattr(kind, "__iter__"))


@contextlib.contextmanager
def _interrupts_deferred() -> Iterator[None]:
    """An impatient second Ctrl-C must not leave the weights half restored."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGINT) is None:
        yield
        return
    received: list[int] = []
    before = signal.signal(signal.SIGINT, lambda number, _: received.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)
        if received:
            signal.raise_signal(signal.SIGINT)
