"""Reads a `DataLoader`'s rows: its longest, some as they come, and how many there are where it has no length."""

import copy
import dataclasses
import io
import itertools
import pickle
from collections.abc import Callable, Iterable, Iterator, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, default_collate

from batchfit._backends.pool import MOST_ROWS, Pool
from batchfit._backends.torch import loaders, orders
from batchfit._data import batches, nodes
from batchfit._data.scan import LongestRows, Scan, row_extents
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


def lengths_of(rows: Sequence[Any], collate: Callable[[Any], Any]) -> list[int]:
    """What rows turn into counts: one may be a text to tokenise, or the path of a file."""
    if collate is default_collate:
        return row_extents(nodes.map_leaves(lambda leaf: leaf if nodes.is_array(leaf) else None, rows[0]))
    return row_extents(collate(list(map(copy_of_row, rows))))


@dataclasses.dataclass
class Found:
    longest: LongestRows = dataclasses.field(default_factory=LongestRows)
    #: The first rows of an epoch.
    first: list[Any] = dataclasses.field(default_factory=list)
    #: Some of the heaviest, where rows differ.
    heavy: list[Any] = dataclasses.field(default_factory=list)
    #: The sum of the lengths of each row that was scanned, in the epoch's order where that is known.
    weights: list[int] = dataclasses.field(default_factory=list)
    #: That of the heaviest in the data set.
    index: Any = None
    #: A data set to train on instead, if this one cannot start over.
    replay: Any = None


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """A row that is a view would take its whole data set along."""
        is_view = type(value) is torch.Tensor and value._base is not None
        return value.detach().clone().__reduce_ex__(pickle.DEFAULT_PROTOCOL) if is_view else NotImplemented


@dataclasses.dataclass
class _Pickled:
    """Tensors that cross processes live in the worker's shared memory, and that goes with the worker."""

    collate: Callable[[Any], Any]

    def __call__(self, rows: Sequence[Any]) -> bytes:
        _Pickler(file := io.BytesIO()).dump(self.collate(rows))
        return file.getvalue()


@dataclasses.dataclass
class _PickLongest:
    """Stands in for the collate function, and passes on only the largest rows of each chunk, and all weights."""

    collate: Callable[[Any], Any]
    fixed_shapes: bool

    def __call__(self, rows: Sequence[Any]) -> Any:
        found, weights = LongestRows(), [0] * len(rows)
        for place, row in enumerate(rows[:2] if self.fixed_shapes else rows):
            if row is not None:  # a corrupt row, which the collate function leaves out
                lengths = lengths_of([row, row], self.collate)
                found.offer((row, lengths), lengths)
                weights[place] = sum(lengths)
        return found.items(), found.vary, weights


def _offer_chunks(chunks: Iterable[Any], scan: Scan, found: Found) -> None:
    for rows, vary, weights in scan.over((chunk, len(chunk[2])) for chunk in chunks):
        found.longest.vary |= vary
        found.weights += weights
        for row, lengths in rows:
            found.longest.offer(row, lengths)


def _read(loader: Any, collate: Callable[[Any], Any], keys: Iterable[Any] | None, workers: int) -> Iterator[Any]:
    """Reads in workers if the user's loader does: files that a data set opens must not be opened here."""
    batching: dict[str, Any] = {"batch_size": _ROWS_PER_CHUNK}
    if keys is not None:
        stream = iter(keys)
        batching = {"batch_sampler": iter(lambda: list(itertools.islice(stream, _ROWS_PER_CHUNK)), [])}
    reader = DataLoader(
        loader.dataset,
        collate_fn=_Pickled(collate) if workers else collate,
        num_workers=workers,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context if workers else None,
        **batching,
    )
    return map(pickle.loads, reader) if workers else iter(reader)


def _rows_of(chunks: Iterable[Sequence[Any]]) -> list[Any]:
    return [row for chunk in chunks for row in chunk if row is not None]


def _pooled(loader: Any, keys: Iterable[Any] | None) -> list[Any]:
    chunks = _read(loader, _as_list, keys, min(loader.num_workers, 1))
    return _rows_of(Pool().fill((chunk, len(chunk)) for chunk in chunks))


def _as_list(rows: Any) -> list[Any]:
    return list(rows)


def read_indexed(loader: Any, scan: Scan) -> Found:
    found, pick = Found(), _PickLongest(loader.collate_fn, has_fixed_shapes(loader))
    found.first = _pooled(loader, orders.first_of_an_epoch(loader, MOST_ROWS))
    if has_fixed_shapes(loader):
        _offer_chunks([pick(found.first)], scan, found)
        return found
    keys, scan.total = orders.to_scan(loader)
    to_read, read = itertools.tee(keys)
    _offer_chunks(_read(loader, pick, to_read, loader.num_workers), scan, found)
    if found.longest.vary:
        scanned, weights = list(itertools.islice(read, len(found.weights))), np.array(found.weights)
        found.index = scanned[weights.argmax()]
        found.heavy = _pooled(loader, [scanned[place] for place in np.argsort(-weights)[:MOST_ROWS]])
        if orders.keeps_order(loader):
            found.weights = weights[np.argsort(scanned)].tolist()
    return found


def wraps_a_stream(dataset: Any) -> bool:
    if not isinstance(dataset, IterableDataset):
        return False
    return any(isinstance(value, Iterator) for value in (dataset, *vars(dataset).values()))


def read_stream(loader: Any, scan: Scan, snapshot: Snapshot) -> Found:
    dataset, found, pick = loader.dataset, Found(), _PickLongest(loader.collate_fn, has_fixed_shapes(loader))
    scan.total = loaders.row_count(loader)
    needs_all = not (has_fixed_shapes(loader) and scan.total)  # without a length, rows are counted
    if loader.num_workers:  # each has its own copy of the stream
        found.first = _pooled(loader, None)
        _offer_chunks(_read(loader, pick, None, loader.num_workers) if needs_all else [pick(found.first)], scan, found)
        return found
    snapshot.add(dataset, is_root=True)
    scan.progress.streams_drawn_from += 1
    stream = iter(dataset)
    drawn = list(itertools.islice(stream, 2))
    one_shot, first_try, pool = wraps_a_stream(dataset), [], Pool()
    if not one_shot:
        snapshot.restore()
        stream = iter(dataset)
        first_try, drawn = drawn, list(itertools.islice(stream, 2))
        one_shot = not batches.are_equal(first_try, drawn)
    scan.progress.streams_drawn_from -= not one_shot
    if one_shot and drawn:
        scan.kept_bytes_per_row = batches.nbytes(drawn[0])

    def chunks() -> Iterator[Any]:
        rows = list(drawn)
        while rows:
            pool.offer(rows, len(rows))
            yield pick(rows)
            rows = list(itertools.islice(stream, _ROWS_PER_CHUNK)) if needs_all or not pool.is_full else []
            drawn.extend(rows if one_shot else ())

    _offer_chunks(chunks(), scan, found)
    found.first = _rows_of(pool.items)
    # Rows that come round again show a data set that does start over, in an order of its own choosing.
    comes_round = first_try and all(any(batches.are_equal(row, later) for later in drawn) for row in first_try)
    if one_shot and not comes_round:
        found.replay = loaders.replay_of(dataset, itertools.chain(first_try, drawn, stream), bool(scan.total))
    return found
