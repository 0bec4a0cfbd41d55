"""Counts the CPU allocator's bytes through the profiler: it sees kernels' workspace, and compiled steps too."""

import collections
import contextlib
import functools
import os
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch._C._profiler import _ExperimentalConfig

#: What the profiler keeps of one event, and a little more than it keeps of one op. Measured with torch 2.13.
_BYTES_PER_EVENT, BYTES_PER_OP = 800, 7_000
_ours_may_be_on = False


def _profile(work: Callable[[], object]) -> Any:
    global _ours_may_be_on
    # The legacy profiler, because the newer one prints lines at each start and stop.
    state = torch.autograd.ProfilerState.CPU
    config = torch.autograd.ProfilerConfig(state, False, True, False, False, False, _ExperimentalConfig())
    try:
        _ours_may_be_on = True
        torch.autograd._enable_profiler_legacy(config)
        work()
    finally:
        threads = stop_profiler()
    return threads


def stop_profiler() -> Any:
    """Safe to call at any time, since Ctrl-C can come between any two statements."""
    global _ours_may_be_on
    threads = None
    if _ours_may_be_on:
        torch.autograd._enable_record_function(True)
        threads = torch.autograd._disable_profiler_legacy() if torch.autograd._profiler_enabled() else None
    _ours_may_be_on = False
    return threads


@functools.cache
def _spend_first_warning() -> None:
    """The allocator prints a warning for the first of every thousand blocks that predate the profiler."""
    older = [torch.empty(1, device="cpu")]
    stderr = os.dup(2)
    try:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        _profile(older.clear)
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)


@contextlib.contextmanager
def operators_unrecorded() -> Iterator[None]:
    """Stops the profiler's records of operators, which take memory when run row by row. Allocations still count."""
    torch.autograd._enable_record_function(False)
    try:
        yield
    finally:
        torch.autograd._enable_record_function(True)


def growth_by_operation(step: Callable[[], object]) -> tuple[dict[Hashable, int], int, int]:
    """Run `step`. For each outermost operator that allocated: the most bytes above the start, during it.

    Also returns the sum of the allocations, and the bytes that the profiler's records took.
    """
    _spend_first_warning()
    events = max(_profile(step), key=len)
    calls: collections.Counter[str] = collections.Counter()
    peak_by_op: dict[Hashable, int] = {}
    key: Hashable = "start"
    allocated = 0
    name, live, depth = None, 0, 0  # depth is 0 outside any operator
    for event in events:
        kind = event.kind()
        if kind == "memory_alloc":
            live += (change := event.cpu_memory_usage())
            if change > 0:
                allocated += change
                if name:
                    calls[name] += 1
                    key, name = (name, calls[name]), None
                peak_by_op[key] = max(live, peak_by_op.get(key, live))
        elif kind == "push":
            if depth:
                depth += 1
            elif event.name().startswith("aten::"):
                name, depth = event.name(), 1
        elif kind == "pop" and depth:
            depth -= 1
    return peak_by_op, allocated, len(events) * _BYTES_PER_EVENT
