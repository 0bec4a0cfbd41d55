"""bitsandbytes never frees a paged optimizer's state. So all trials share one set of buffers, and the run gets it."""

import sys
from collections.abc import Callable
from typing import Any

from batchfit._trial.snapshot import Snapshot


class _Pool:
    """Stands in for `get_paged`, whose caller clears the buffer. It leaves once the last spare one has been taken."""

    def __init__(self, module: Any) -> None:
        self._module, self._allocate = module, module.get_paged
        self._spare: list[tuple[object, Any]] = []
        self._lent: list[tuple[object, Any]] | None = None

    def __call__(self, *shape: int, **kind: Any) -> Any:
        key = (shape, kind)
        place = next((place for place, (spare_key, _) in enumerate(self._spare) if spare_key == key), None)
        buffer = self._allocate(*shape, **kind) if place is None else self._spare.pop(place)[1]
        if self._lent is not None:
            self._lent.append((key, buffer))
        self._leave_if_empty()
        return buffer

    def _leave_if_empty(self) -> None:
        if self._lent is None and not self._spare:
            self._module.get_paged = self._allocate

    def lend(self) -> Callable[[], None]:
        """Notes the buffers that trials take, for reuse, until the returned function is called."""
        self._lent, self._module.get_paged = [], self

        def stop() -> None:
            self._lent = None
            self._leave_if_empty()

        return stop

    def take_back(self) -> None:
        self._spare, self._lent = [*self._spare, *(self._lent or ())], []


def share_buffers(snapshot: Snapshot) -> None:
    if module := sys.modules.get("bitsandbytes.functional"):
        pool = module.get_paged if isinstance(module.get_paged, _Pool) else _Pool(module)
        snapshot.exits.callback(pool.lend())
        snapshot.on_restore(pool.take_back)
