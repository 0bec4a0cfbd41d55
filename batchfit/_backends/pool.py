"""Keeps a bounded number of real rows for trials."""

import time
from collections.abc import Iterable, Iterator
from typing import Any

from batchfit._data import batches
from batchfit._trial import host_memory

MOST_ROWS = 2048
_MOST_BYTES, _SHARE_OF_ROOM, _MOST_SECONDS = 64 << 20, 1 / 128, 2.0


class Pool:
    """Holds batches, or lists of rows, for trials. The first is always taken."""

    def __init__(self, most_items: int | None = None) -> None:
        self.items: list[Any] = []
        self.is_full = False
        self._most_items, self._rows, self._nbytes = most_items, 0, 0

    def offer(self, item: Any, rows: int) -> None:
        if self.is_full:
            return
        if not self.items:  # workers have started and files are open by now
            self._deadline, self._resident = time.monotonic() + _MOST_SECONDS, host_memory.resident()
            self._most_bytes = min(_MOST_BYTES, _SHARE_OF_ROOM * host_memory.room().nbytes)
        self.items.append(item)
        self._rows += rows
        self._nbytes += batches.nbytes(item)
        # Images and graphs do not tell their size, but the process shows it.
        taken = max(self._nbytes, host_memory.resident() - self._resident - host_memory.NOISE)
        has_enough = self._rows >= MOST_ROWS or len(self.items) == self._most_items
        self.is_full = has_enough or taken > self._most_bytes or time.monotonic() > self._deadline

    def fill(self, chunks: Iterable[tuple[Any, int]]) -> list[Any]:
        """Takes (item, its rows) pairs until the pool is full. Nothing is drawn that is not kept."""
        stream: Iterator[tuple[Any, int]] = iter(chunks)
        while not self.is_full and (chunk := next(stream, None)):
            self.offer(*chunk)
        return self.items
