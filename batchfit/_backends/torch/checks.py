"""Compares a `DataLoader` with itself at another size, by what both yield."""

import itertools
from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, default_collate

from batchfit._backends import registry
from batchfit._backends.ready_made import size_of
from batchfit._backends.torch import loaders, longest
from batchfit._data import layout
from batchfit._data.data import Harm, Mismatch, other_rows

#: A batch sampler is followed through an epoch of up to this many rows.
_MOST_ROWS = 1_000_000
#: `batches(size, count)` gives the first batches at a size, from rows that were read before.
FirstBatches = Callable[[int, int], list[Any]]


def _has_custom_batching(loader: Any) -> bool:
    """Whether the loader batches in a custom way, so that only drawing from it can tell what it yields."""
    return not (loaders.cuts_its_sampler_plainly(loader) and type(loader).__iter__ is DataLoader.__iter__)


def has_custom_sampler(loader: Any) -> bool:
    return not type(getattr(loader.batch_sampler, "sampler", None)).__module__.startswith("torch.")


def chooses_its_rows(loader: Any) -> bool:
    """Whether the user's code chooses each batch's rows, in a way that may follow the batch size."""
    return _has_custom_batching(loader) or has_custom_sampler(loader)


def drawn(loader: Any, count: int) -> list[Any]:
    light = loaders.changed(loader, num_workers=min(loader.num_workers, 1), persistent_workers=False, pin_memory=False)
    with registry.random_state_kept(loader):
        return list(itertools.islice(light, count))


def _epoch(loader: Any) -> tuple[int | None, int | None]:
    """The rows that it yields, and those of its largest batch. None for what is not known."""
    size, rows = loaders.batch_size_of(loader), loaders.row_count(loader)
    if loaders.cuts_its_sampler_plainly(loader):
        return rows and size and (rows - rows % size if loaders.drops_last(loader) else rows), None
    total = largest = 0
    with registry.random_state_kept(loader):
        for count in map(len, loader.batch_sampler):
            total, largest = total + count, max(largest, count)
            if total > _MOST_ROWS:
                return None, largest
    return total, largest


def mismatch(
    original: Any, new: Any, size: int, exact: bool, read_before: FirstBatches | None, is_stream: bool = False
) -> Mismatch | None:
    """`new` is a view of `original`, or what the user's own code builds at `size`. Nothing is drawn from a stream."""
    if size == loaders.batch_size_of(original):
        return None
    try:
        return other_epoch(original, new, size, exact) or _other_batches(
            original, new, size, exact, read_before, is_stream
        )
    except Exception as error:  # it runs at its own size
        return Mismatch(f"at {size:,} the loader fails ({type(error).__name__}: {error!s:.100})", Harm.FAILURE)


def other_epoch(original: Any, new: Any, size: int, exact: bool) -> Mismatch | None:
    (user_rows, user_largest), (rows, largest) = _epoch(original), _epoch(new)
    if largest is not None and (largest > size or largest == 0 or largest == user_largest != size):
        return Mismatch(f"asked for {size:,} rows, the batch sampler gives {largest:,}", Harm.FAILURE)
    # Each worker drops the remainder of its own share of a stream.
    has_shares = isinstance(original.dataset, IterableDataset) and original.num_workers > 1
    if rows is None or user_rows is None or has_shares:
        return other_rows(size) if exact and loaders.drops_last(original) else None
    return _other_count(user_rows, rows, max(size, loaders.batch_size_of(original) or 0), size, exact)


def other_ready_made_epoch(original: Any, new: Any, user_size: int, size: int, exact: bool) -> Mismatch | None:
    """Compares the epochs of two loaders that the user's code built, and that make their batches by themselves."""
    user_rows, rows = _ready_made_rows(original, user_size), _ready_made_rows(new, size)
    if rows is None or user_rows is None:
        return other_rows(size) if exact else None
    return _other_count(user_rows, rows, max(size, user_size), size, exact)


def _ready_made_rows(loader: Any, size: int) -> int | None:
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return None
    with registry.random_state_kept(loader):
        keys = list(itertools.islice(loader.sampler, _MOST_ROWS))
        if keys and isinstance(keys[0], list):  # its sampler is a batch sampler
            return sum(map(len, keys))
        last = loaders.changed(loader, sampler=sorted(keys)[-1:])
        return max(0, len(keys) - 1) * size + sum(map(size_of, drawn(last, 1)))


def _other_count(user_rows: int, rows: int, batch: int, size: int, exact: bool) -> Mismatch | None:
    if abs(rows - user_rows) >= batch:
        return Mismatch(f"at {size:,} an epoch would have {rows:,} rows in place of {user_rows:,}")
    return other_rows(size) if exact and rows != user_rows else None


def _other_batches(
    original: Any, new: Any, size: int, exact: bool, read_before: FirstBatches | None, is_stream: bool
) -> Mismatch | None:
    user_size = loaders.batch_size_of(original) or size
    sampler, new_sampler = (getattr(loader.batch_sampler, "sampler", None) for loader in (original, new))
    laid_out_for = getattr(new_sampler, "batch_size", None)
    if not _has_custom_batching(original) and laid_out_for not in (None, size):
        return Mismatch(f"the sampler {type(sampler).__name__} lays out batches of {laid_out_for}")
    is_laid_out_anew = _has_custom_batching(original) or (has_custom_sampler(original) and new_sampler is not sampler)
    can_draw = not (is_stream or longest.wraps_a_stream(original.dataset) or hasattr(sampler, "__next__"))
    wanted = layout.batches_to_see(user_size)
    is_indexed = not isinstance(original.dataset, IterableDataset)
    has_custom_code = has_custom_sampler(original) or (is_indexed and original.collate_fn is not default_collate)
    if can_draw and (is_laid_out_anew or (has_custom_code and not read_before)):
        user_batches, new_batches = drawn(original, wanted if chooses_its_rows(original) else 1), drawn(new, 1)
    elif read_before:
        user_batches, new_batches = read_before(user_size, wanted), read_before(size, 2)
    else:
        return None
    must_differ = min(size, user_size) < (loaders.row_count(original) or _MOST_ROWS) and user_batches and new_batches
    if must_differ and (ignored := layout.ignored_size(user_batches[0], new_batches[0], size)):
        return ignored
    return None if exact else layout.broken_layout(layout.layout_of(user_batches), new_batches, size, is_laid_out_anew)
