"""The same `DataLoader` at another batch size."""

import contextlib
import copy
import itertools
from collections.abc import Iterator
from typing import Any

from torch.utils.data import BatchSampler, IterableDataset

from batchfit._backends import registry
from batchfit._data.views import view_of
from batchfit._trial.objects import slots_of


def batch_size_of(loader: Any) -> int | None:
    size = getattr(loader, "batch_size", None) or getattr(getattr(loader, "batch_sampler", None), "batch_size", None)
    return size if isinstance(size, int) else None


def cuts_its_sampler_plainly(loader: Any) -> bool:
    """Whether the loader's batches are its sampler's keys, so many at a time."""
    return type(loader.batch_sampler).__iter__ is BatchSampler.__iter__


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


def why_fixed(loader: Any) -> str | None:
    """Why the loader cannot be had at another size, if so."""
    if (sampler := loader.batch_sampler) is None:
        return "it has batch_size=None, so its data set makes the batches"
    if type(sampler) is BatchSampler or (
        hasattr(sampler, "batch_size") and batch_size_of(sampler) and _follows_its_size(sampler, row_count(loader))
    ):
        return None
    return (
        f"the batch sampler {type(sampler).__name__} cannot be resized, as it does not follow a `batch_size` attribute"
    )


def rebatch(loader: Any, size: int) -> Any:
    """A view, so that what the user changes in the loader or its sampler between epochs reaches training."""
    shown = {"batch_size": loader.batch_size and size, "_iterator": None}
    return view_of(loader, batch_sampler=_resized(loader.batch_sampler, size), **shown)


def _resized(sampler: Any, size: int) -> Any:
    if isinstance(inner := getattr(sampler, "batch_sampler", None), BatchSampler):  # it deals these out to the ranks
        return view_of(sampler, batch_size=size, batch_sampler=_resized(inner, size))
    if "batch_size" in getattr(sampler, "__dict__", ()) and not slots_of(sampler):
        return view_of(sampler, batch_size=size)
    sampler = copy.copy(sampler)  # a property or a slot, which a view would pass by
    sampler.batch_size = size
    return sampler


def _follows_its_size(sampler: Any, rows: int | None) -> bool:
    """Tried at a multiple of its own size too, since one that lays out groups may not go below a group."""
    user_size = sampler.batch_size
    for sizes in ((2, 3), (2 * user_size,)):
        probe = copy.copy(sampler)
        with registry.random_state_kept(probe), contextlib.suppress(Exception):
            if all(_largest_batch(probe, size) == min(size, rows or size) for size in sizes):
                return True
    return False


def _largest_batch(sampler: Any, size: int) -> int:
    return max(map(len, itertools.islice(_resized(sampler, size), 8)), default=0)


class Replay(IterableDataset):
    """A stream that cannot start over, with the rows that were already drawn put back in front."""

    def __init__(self, dataset: Any, whole_stream: Iterator[Any]) -> None:
        self.dataset, self._pending = dataset, [whole_stream]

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


def replay_of(dataset: Any, whole_stream: Iterator[Any], has_length: bool) -> Replay:
    return (SizedReplay if has_length else Replay)(dataset, whole_stream)
