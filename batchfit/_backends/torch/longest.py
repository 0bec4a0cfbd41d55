"""Scans a `DataLoader` for its longest rows, and counts them where it has no length."""

import copy
import dataclasses
import itertools
import pickle
from collections.abc import Callable, Iterable, Iterator, MutableMapping, Sequence, Sized
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, default_collate

from batchfit._backends.torch import loaders
from batchfit._data import batches
from batchfit._data.data import FIXED_SHAPE_ROWS
from batchfit._data.scan import LongestRows, Scan, row_extents, spread_over
from batchfit._trial.snapshot import Snapshot

#: Few enough that large rows do not fill the host, or outlast the time for a scan.
_ROWS_PER_CHUNK = 32


def copy_of_row(row: Any) -> Any:
    if isinstance(row, MutableMapping):
        copied = copy.copy(row)
        copied.update({key: copy_of_row(value) for key, value in row.items()})
        return copied
    if type(row) in (list, tuple) and row and not isinstance(row[0], int | float):
        return type(row)(map(copy_of_row, row))
    return row.copy() if isinstance(row, list) else row


def has_fixed_shapes(loader: Any) -> bool:
    """The default collate function stacks, so with it all rows of a working loader have one shape."""
    stacks = loader.collate_fn is default_collate and loader.batch_size != 1
    return stacks or isinstance(loader.dataset, TensorDataset)


@dataclasses.dataclass
class _PickLongest:
    """Stands in for the collate function, and passes on only the largest rows of each chunk."""

    collate: Callable[[Any], Any]
    fixed_shapes: bool
    pickled: bool = False

    def __call__(self, rows: Sequence[Any]) -> Any:
        found = LongestRows()
        for row in rows[:2] if self.fixed_shapes else rows:
            if row is not None:  # a corrupt row, which the collate function leaves out
                lengths = self.lengths(row)
                found.offer((row, lengths), lengths)
        picked = (found.items(), found.vary, len(rows))
        # Tensors that cross processes live in the worker's shared memory, and that goes with the worker.
        return pickle.dumps(picked) if self.pickled else picked

    def lengths(self, row: Any) -> list[int]:
        # What the row turns into counts: it may be a text to tokenise, or the path of a file.
        if self.collate is default_collate:
            return row_extents(batches.map_leaves(lambda leaf: leaf if batches.is_array(leaf) else None, row))
        return row_extents(self.collate([copy_of_row(row), copy_of_row(row)]))


def _offer_chunks(chunks: Iterable[Any], scan: Scan, found: LongestRows) -> None:
    unpacked = (pickle.loads(chunk) if isinstance(chunk, bytes) else chunk for chunk in chunks)
    for rows, vary, _ in scan.over((chunk, chunk[2]) for chunk in unpacked):
        found.vary |= vary
        for row, lengths in rows:
            found.offer(row, lengths)


def _picking_loader(loader: Any, **batching: Any) -> Any:
    """Reads in workers if the user's loader does: files that a data set opens must not be opened here."""
    few_rows = has_fixed_shapes(loader) and not isinstance(loader.dataset, IterableDataset)
    workers = min(loader.num_workers, 1) if few_rows else loader.num_workers
    return DataLoader(
        loader.dataset,
        collate_fn=_PickLongest(loader.collate_fn, has_fixed_shapes(loader), pickled=workers > 0),
        num_workers=workers,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context if workers else None,
        **batching,
    )


def read_indexed(loader: Any, scan: Scan, found: LongestRows, snapshot: Snapshot) -> None:
    sampler = getattr(loader.batch_sampler, "sampler", None)
    is_torchs = type(sampler).__module__.startswith("torch.")
    draws_from_all = sampler is None or (is_torchs and not hasattr(sampler, "indices"))
    if isinstance(loader.dataset, Sized) and (draws_from_all or isinstance(sampler, Iterator)):
        scan.total = len(loader.dataset)
        indices: Iterator[Any] = spread_over(scan.total)
    else:
        snapshot.add(sampler, is_root=True)
        scan.total = loaders.row_count(loader)
        indices = iter(sampler or itertools.chain.from_iterable(loader.batch_sampler))
    if has_fixed_shapes(loader):
        indices = itertools.islice(indices, FIXED_SHAPE_ROWS)
    chunks = iter(lambda: list(itertools.islice(indices, _ROWS_PER_CHUNK)), [])
    _offer_chunks(_picking_loader(loader, batch_sampler=chunks), scan, found)


def wraps_a_stream(dataset: Any) -> bool:
    if not isinstance(dataset, IterableDataset):
        return False
    return any(isinstance(value, Iterator) for value in (dataset, *vars(dataset).values()))


def read_stream(loader: Any, scan: Scan, found: LongestRows, snapshot: Snapshot) -> Any:
    """Returns a data set to train on instead, if this one cannot start over."""
    dataset = loader.dataset
    scan.total = loaders.row_count(loader)
    most_chunks = 1 if has_fixed_shapes(loader) and scan.total else None  # without a length, rows are counted
    if loader.num_workers:  # each has its own copy of the stream
        _offer_chunks(itertools.islice(_picking_loader(loader, batch_size=_ROWS_PER_CHUNK), most_chunks), scan, found)
        return None
    snapshot.add(dataset, is_root=True)
    stream = iter(dataset)
    drawn = list(itertools.islice(stream, 2))
    one_shot, first_try = wraps_a_stream(dataset), []
    if not one_shot:
        snapshot.restore()
        stream = iter(dataset)
        first_try, drawn = drawn, list(itertools.islice(stream, 2))
        one_shot = not _same(first_try, drawn)
    if one_shot and drawn:
        scan.kept_bytes_per_row = batches.nbytes(drawn[0])

    def chunks() -> Iterator[Any]:
        rows = list(drawn)
        while rows:
            yield _PickLongest(loader.collate_fn, has_fixed_shapes(loader))(rows)
            rows = list(itertools.islice(stream, _ROWS_PER_CHUNK))
            drawn.extend(rows if one_shot else ())

    _offer_chunks(itertools.islice(chunks(), most_chunks), scan, found)
    # Rows that come round again show a data set that does start over, in an order of its own choosing.
    if not one_shot or (first_try and all(any(_same(row, later) for later in drawn) for row in first_try)):
        return None
    return (loaders.SizedReplay if scan.total else loaders.Replay)(dataset, first_try + drawn, stream)


def _same(first: Any, second: Any) -> bool:
    pairs = itertools.zip_longest(batches.leaves(first), batches.leaves(second))
    comparable = (torch.Tensor, np.ndarray, list, tuple, str, bytes, int, float)
    compared = ((one, other) for one, other in pairs if isinstance(one, comparable) or other is None)
    return all(np.array_equal(one, other) or one is other for one, other in compared)
