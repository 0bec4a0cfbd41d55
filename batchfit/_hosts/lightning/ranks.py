"""Lets each rank of a DDP job try sizes by itself."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist


def are_several() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def gather(value: Any) -> list[Any]:
    if not are_several():
        return [value]
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


class Solitude:
    """Inside `alone()` collectives return at once, with tensors of the real shapes.

    SyncBatchNorm, `sync_dist` and metrics communicate even without DDP's wrapper, and would wait for ever for
    a rank that has run out of memory.
    """

    def __init__(self) -> None:
        self._group: Any = None

    def __enter__(self) -> Solitude:
        if are_several():
            import torch.testing._internal.distributed.fake_pg  # noqa: F401 - registers the backend

            self._group = dist.new_group(backend="fake")
        return self

    def __exit__(self, *_: object) -> None:
        if self._group is not None:
            dist.destroy_process_group(self._group)

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        if self._group is None:
            yield
            return
        real, dist.group.WORLD = dist.group.WORLD, self._group
        try:
            yield
        finally:
            dist.group.WORLD = real
