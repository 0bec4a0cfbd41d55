"""The ranks of a `torch.distributed` job."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from batchfit._trial import host_memory
from batchfit._trial.ranks import Ranks


def _are_several() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


class TorchRanks(Ranks):
    def __init__(self, ranks_on_this_host: int) -> None:
        self._ranks_on_this_host = ranks_on_this_host
        self._local_group: Any = None

    def gather(self, value: Any) -> list[Any]:
        if not _are_several():
            return [value]
        values: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(values, value)
        return values

    @contextlib.contextmanager
    def searching(self) -> Iterator[None]:
        with host_memory.shared_by(self._ranks_on_this_host), contextlib.ExitStack() as stack:
            if _are_several():
                import torch.testing._internal.distributed.fake_pg  # noqa: F401 - registers the backend

                self._local_group = dist.new_group(backend="fake")
                stack.callback(dist.destroy_process_group, self._local_group)
            yield

    @contextlib.contextmanager
    def local_collectives(self) -> Iterator[None]:
        """Inside, collectives return at once, with tensors of the real shapes.

        SyncBatchNorm, `sync_dist` and metrics communicate even without DDP's wrapper, and would wait for ever for
        a rank that has run out of memory.
        """
        with contextlib.ExitStack() as stack:
            if self._local_group is not None:
                stack.callback(setattr, dist.group, "WORLD", dist.group.WORLD)
                dist.group.WORLD = self._local_group
            yield
