"""The host's memory: how much more this process may take, and how much a step took."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import re
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

#: Kept free for the rest of the machine, since running out there is not an error that can be caught.
_RESERVE = 0.1
#: Heap growth and lazily loaded code move the resident size by about this much.
NOISE = 4 << 20
#: The limit, the usage, and the parts of that which are cached files: the kernel drops those before it kills.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", ("inactive_file", "active_file")),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_inactive_file", "total_active_file")),
}
_libc = ctypes.CDLL(None) if sys.platform == "linux" else None


def cgroup_limits(
    membership: Path = Path("/proc/self/cgroup"), mount: Path = Path("/sys/fs/cgroup")
) -> Iterator[tuple[int, int]]:
    """(limit, used) of each cgroup around this process, in either version's layout."""
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        limit, usage, caches = _CGROUP_FILES[controller]
        group_path = Path(path.lstrip("/"))
        # A container sees its own group at the top of the mount, whatever its path says.
        for folder in (mount / controller / level for level in (group_path, *group_path.parents)):
            with contextlib.suppress(OSError, ValueError):  # no such level, or a limit of "max"
                stats = dict(row.split() for row in (folder / "memory.stat").read_text().splitlines())
                used = int((folder / usage).read_text()) - sum(int(stats.get(cache, 0)) for cache in caches)
                yield int((folder / limit).read_text()), used


def total() -> int:
    return min([psutil.virtual_memory().total, *(limit for limit, _ in cgroup_limits())])


_process = functools.lru_cache(maxsize=1)(psutil.Process)  # by pid, so that a fork gets its own


def resident() -> int:
    return _process(os.getpid()).memory_info().rss


def high_water_mark() -> int:
    """The peak resident size since the latest `Growth` began. Only Linux keeps one that can be reset."""
    return _status("VmHWM") if sys.platform == "linux" else resident()


@dataclass(frozen=True)
class Room:
    nbytes: int
    #: False under a resource limit, where an allocation fails with an error.
    fatal: bool


def room(in_one_block: bool = False) -> Room:
    """The gaps in the heap serve many small allocations, but not one large block."""
    free = min([psutil.virtual_memory().available, *(limit - used for limit, used in cgroup_limits())])
    # Ranks of one job search at the same moment, and each sees all of the free memory.
    rooms = [Room(int(free * (1 - _RESERVE)) // _sharers, fatal=True)]
    if sys.platform == "linux":
        process = psutil.Process()
        for resource, field in ((psutil.RLIMIT_DATA, "VmData"), (psutil.RLIMIT_AS, "VmSize")):
            if (limit := process.rlimit(resource)[0]) != psutil.RLIM_INFINITY:
                rooms.append(Room(limit - _status(field) + (0 if in_one_block else _free_heap()), fatal=False))
    return min(rooms, key=lambda room: room.nbytes)


_sharers = 1


@contextlib.contextmanager
def shared_by(processes: int) -> Iterator[None]:
    global _sharers
    before, _sharers = _sharers, processes
    try:
        yield
    finally:
        _sharers = before


def _status(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def trim() -> None:
    """Return freed heap to the system, or the next step would reuse it unseen."""
    if _libc and hasattr(_libc, "malloc_trim"):  # glibc's
        _libc.malloc_trim(0)


class _HeapInfo(ctypes.Structure):
    _fields_ = (("before", ctypes.c_size_t * 8), ("free", ctypes.c_size_t), ("after", ctypes.c_size_t))


def _free_heap() -> int:
    """A resource limit counts it as taken, but a step can use it."""
    if not (_libc and hasattr(_libc, "mallinfo2")):
        return 0
    _libc.mallinfo2.restype = _HeapInfo
    return _libc.mallinfo2().free


class Growth:
    """Measures how far the resident size rises inside a `with` block."""

    nbytes = 0

    def __enter__(self) -> Growth:
        self._start = self._highest = resident()
        self._sampler: threading.Thread | None = None
        if os.access("/proc/self/clear_refs", os.W_OK):
            Path("/proc/self/clear_refs").write_text("5")  # resets the kernel's high-water mark
        else:
            self._done = threading.Event()
            self._sampler = threading.Thread(target=self._sample, daemon=True)
            self._sampler.start()
        return self

    def _sample(self) -> None:
        while not self._done.wait(0.002):
            self._highest = max(self._highest, resident())

    def __exit__(self, *_: object) -> None:
        if self._sampler:
            self._done.set()
            self._sampler.join()
        else:
            self._highest = high_water_mark()
        self.nbytes = max(0, self._highest - self._start)
