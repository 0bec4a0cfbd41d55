"""Where the values of saved arrays wait: in memory while there is plenty, and otherwise in a nameless file."""

import contextlib
import functools
import os
import tempfile
from collections.abc import Callable, Iterable
from typing import IO, Any

import numpy as np

from batchfit._core.errors import needs_temporary_space
from batchfit._trial import host_memory

_WORTH_A_FILE = 64 << 10
#: Copies may take this share of what is still free. Ranks that save at once thus slow each other down, and stop.
_SHARE_OF_ROOM = 1 / 3

Read = Callable[[], Any]


class Stash:
    """`shares_host` says that the values live in the host's memory, where a copy would shrink the answer."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._bytes_in_memory = 0

    def keep(self, array: Any, shares_host: bool) -> Read:
        """Keep a NumPy array's values, and return how to read them. From a card, `array` is a copy already."""
        if array.dtype.hasobject or self.takes_in_memory(array.nbytes, shares_host):
            kept = array.copy() if shares_host else array
            return lambda: kept
        return self.write([array], array.dtype, array.shape)

    def takes_in_memory(self, nbytes: int, shares_host: bool) -> bool:
        """Whether a copy of this size may be kept in memory. If so, it is counted."""
        if nbytes < _WORTH_A_FILE:
            return True
        if shares_host or self._bytes_in_memory + nbytes > _SHARE_OF_ROOM * host_memory.room().nbytes:
            return False
        self._bytes_in_memory += nbytes
        return True

    def write(self, pieces: Iterable[Any], dtype: Any, shape: tuple[int, ...]) -> Read:
        """Put one array in the file, a piece at a time."""
        with needs_temporary_space():
            file = self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115 - see close()
            offset = file.seek(0, os.SEEK_END)
            for piece in pieces:
                file.write(np.ascontiguousarray(piece).reshape(-1).view(np.uint8))
            file.flush()
        return functools.partial(np.memmap, file, dtype, "r+", offset, shape)

    def close(self) -> None:
        if self._file:
            with contextlib.suppress(OSError):  # a write that failed is tried again here
                self._file.close()
