"""The same `DataLoader` at another batch size."""

import copy
import itertools
from collections.abc import Iterator
from typing import Any

from torch.utils.data import BatchSampler, IterableDataset

from batchfit._backends.torch.state import TorchSaver
from batchfit._core.errors import InputError
from batchfit._trial.snapshot import Snapshot


def batch_size_of(loader: Any) -> int | None:
    size = getattr(loader, "batch_size", None) or getattr(getattr(loader, "batch_sampler", None), "batch_size", None)
    return size if isinstance(size, int) else None


def drops_last(loader: Any) -> bool:
    return bool(getattr(loader.batch_sampler, "drop_last", loader.drop_last))


def row_count(loader: Any) -> int | None:
    """Rows in one pass, which is up to the sampler."""
    sampler = getattr(loader.batch_sampler, "sampler", loader.dataset)
    try:
        return len(loader.dataset if isinstance(loader.dataset, IterableDataset) else sampler)
    except (TypeError, NotImplementedError):
        return None


def changed(loader: Any, **attributes: Any) -> Any:
    """A copy, not a new call of the constructor: subclasses take all sorts of arguments."""
    clone = copy.copy(loader)
    vars(clone).update(attributes, _iterator=None)
    return clone


def rebatch(loader: Any, size: int) -> Any:
    sampler = loader.batch_sampler
    if sampler is None:
        raise InputError(
            "This DataLoader has batch_size=None: its data set makes the batches, so they cannot be resized. "
            "Let the data set yield single rows, and give the loader a batch_size."
        )
    resized = copy.copy(sampler)
    if batch_size_of(sampler):
        resized.batch_size = size
    if type(sampler) is not BatchSampler and not _follows_its_size(resized, size, row_count(loader)):
        raise InputError(
            f"The batch sampler {type(sampler).__name__} cannot be resized, because its batches do not follow a "
            "`batch_size` attribute. Make it read `self.batch_size` as it iterates, or use sampler= and batch_size=."
        )
    return changed(loader, batch_sampler=resized, batch_size=loader.batch_size and size)


def _follows_its_size(sampler: Any, size: int, rows: int | None) -> bool:
    if getattr(sampler, "batch_size", None) != size:
        return False
    probe = copy.copy(sampler)
    with Snapshot([TorchSaver()], [probe, getattr(probe, "sampler", None)]):
        for probe.batch_size in (2, 3):
            if max(map(len, itertools.islice(probe, 8)), default=0) != min(probe.batch_size, rows or 3):
                return False
    return True


class Replay(IterableDataset):
    """A stream that cannot start over, with the rows that were already drawn put back in front."""

    def __init__(self, dataset: Any, drawn: list[Any], rest: Iterator[Any]) -> None:
        self.dataset, self._pending = dataset, [itertools.chain(drawn, rest)]

    @property
    def has_rows(self) -> bool:
        return bool(self._pending)

    def __iter__(self) -> Iterator[Any]:
        # A pass that is abandoned early leaves its remainder to the next, as the stream itself would.
        if not self._pending:
            yield from self.dataset
            return
        for row in self._pending[0]:  # noqa: UP028 - `yield from` would close the stream with the pass
            yield row
        self._pending.clear()


class SizedReplay(Replay):
    def __len__(self) -> int:
        return len(self.dataset)
