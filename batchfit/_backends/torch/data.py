"""torch's kinds of data: a `DataLoader`, and whatever can be put in one."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence, Sized
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from batchfit._backends import registry
from batchfit._backends.torch import allocations, loaders, longest
from batchfit._core.errors import InputError
from batchfit._core.progress import Progress
from batchfit._data import batches
from batchfit._data.data import FIXED_SHAPE_ROWS, Data
from batchfit._data.scan import LongestRows, Scan, holds_prose


def as_tensor(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc":
        return torch.tensor(np.ascontiguousarray(leaf))
    return leaf


@batches.take.register(torch.Tensor)
def _take(array: Any, indices: Any) -> Any:
    return array.detach().index_select(0, torch.from_numpy(indices).to(array.device))


def from_sample(sample: Any) -> Data:
    return Data().with_sample(batches.as_arrays(sample, "sample")).converted(as_tensor)


class Columns(Dataset):
    """Arrays in tuples and dicts, as a data set."""

    def __init__(self, columns: Any, name: str) -> None:
        self._columns = batches.as_arrays(columns, name)
        self._rows = batches.count_rows(self._columns, name)

    def __len__(self) -> int:
        return self._rows

    def __getitem__(self, index: int) -> Any:
        return batches.map_leaves(lambda leaf: leaf[index] if self._is_column(leaf) else leaf, self._columns)

    def _is_column(self, leaf: Any) -> bool:
        return batches.is_array(leaf) or isinstance(leaf, list | tuple)


def _is_stream(data: Any) -> bool:
    return isinstance(data, Iterator) or longest.wraps_a_stream(getattr(data, "dataset", data))


def refuse_stream(data: Any, what: str) -> None:
    if _is_stream(data):
        raise InputError(
            f"The {what} data ({type(data).__name__}) can be read only once, and rows drawn for trials would be lost. "
            f"Pass one batch of its longest rows as {batches.ARGUMENT_FOR_A_BATCH[what]}."
        )


def for_call(source: Any, what: str, progress: Progress, sample: Any = None) -> Data:
    """The calls must leave the data as it was."""
    if source is None or (sample is not None and _is_stream(source)):
        return from_sample(sample)
    refuse_stream(source, what)
    is_rows = isinstance(source, list) and not batches.is_list_of_columns(source)
    if is_rows or isinstance(source, Dataset) or (hasattr(source, "column_names") and isinstance(source, Sized)):
        # Rows in a list are as cheap to check as they are likely to be ragged.
        loader = DataLoader(source, batch_size=2, collate_fn=_stack if is_rows else None)
        data = dataclasses.replace(scanned(loader, what, progress, sample), batch_size=None)
    elif isinstance(source, DataLoader):
        data = scanned(source, what, progress, sample)
    else:
        data = scanned(batches.as_arrays(source, f"the {what} data"), what, progress, sample)
        if sample is None and holds_prose(batches.repeat_rows(data.arrays, FIXED_SHAPE_ROWS)):
            return for_call(Columns(data.arrays, f"the {what} data"), what, progress)
    if is_rows and _could_be_a_batch(source[0]):
        data = data.with_notes(f"each item of the {what} list was taken as one row; if they are batches, join them")
    if data.replay is not None:
        data = data.with_notes(
            f"the {what} data did not start over: if it is a stream, the rows read here are gone from it"
        )
    return data


def scanned(source: Any, what: str, progress: Progress, sample: Any) -> Data:
    return registry.scanned(source, what, progress, batches.as_arrays(sample, "sample")).converted(as_tensor)


def _could_be_a_batch(row: Any) -> bool:
    lengths = [len(leaf) if batches.is_array(leaf) else 1 for leaf in batches.leaves(row)]
    return len(lengths) > 1 and min(lengths) == max(lengths) > 1


def from_loader(loader: Any, scan: Scan | None) -> Data:
    data = Data(
        loaders.row_count(loader),
        loaders.batch_size_of(loader),
        loaders.drops_last(loader),
        resized=functools.partial(loaders.rebatch, loader),
        require_resizable=functools.partial(loaders.rebatch, loader, 2),
    )
    if scan and data.rows == 0:
        raise InputError(f"There are no rows in the {scan.what} data. Pass at least one.")
    if scan and loader.batch_sampler is None:
        data.require_resizable()
    return _with_longest_rows(data, loader, scan) if scan and scan.needs_longest else data


def _with_longest_rows(data: Data, loader: Any, scan: Scan) -> Data:
    found, replay = _read(loader, scan)
    if replay is not None:
        whole = loaders.changed(loader, dataset=replay)
        data = dataclasses.replace(data, replay=replay, resized=functools.partial(loaders.rebatch, whole))
    if loader.collate_fn in (default_collate, _stack) and holds_prose(found.items()[0]):
        if isinstance(loader.dataset, IterableDataset):
            data = data.with_notes(f"the {scan.what} texts were not compared; pass a batch of the longest as sample=")
        else:
            loader, scan = loaders.changed(loader, collate_fn=_stack_beside_text), Scan(scan.progress, scan.what)
            found, _ = _read(loader, scan)
    stacks = loader.collate_fn in (default_collate, _stack)
    if stacks and found.vary and (scan.what, data.batch_size) != ("validation", 1):
        raise InputError(
            f"The {scan.what} rows differ in shape, and the default collate function cannot stack them. "
            "Pass a DataLoader whose collate_fn pads them."
        )
    if data.rows is None and isinstance(loader.dataset, IterableDataset):
        data = dataclasses.replace(data, rows=scan.rows, rows_at_least=scan.rows_at_least)
    if not longest.has_fixed_shapes(loader):
        data = data.with_notes(*scan.notes(found.vary))
    rows = found.items()[:1] if stacks else found.items()
    return dataclasses.replace(data, collate=functools.partial(_collate, loader.collate_fn, rows))


def _read(loader: Any, scan: Scan) -> tuple[LongestRows, Any]:
    found = LongestRows()
    with registry.random_state_kept(loader) as snapshot:
        reader = longest.read_stream if isinstance(loader.dataset, IterableDataset) else longest.read_indexed
        replay = reader(loader, scan, found, snapshot)
    if not found.items():
        raise InputError(f"There are no rows in the {scan.what} data. Pass at least one.")
    return found, replay


def _stack_beside_text(rows: Sequence[Any]) -> Any:
    """The default collate function passes strings on as they are, so with them rows may differ."""
    return _stack(rows)


def _stack(rows: Sequence[Any]) -> Any:
    """The default collate function, under a name that does not vouch for the rows' shapes."""
    return default_collate([np.asarray(row) if _is_numbers(row) else row for row in rows])


def _is_numbers(row: Any) -> bool:
    return isinstance(row, list) and all(isinstance(item, int | float) for item in row)


def _collate(collate: Callable[[Any], Any], rows: Sequence[Any], size: int) -> Any:
    if collate in (default_collate, _stack):  # repeating a stacked batch is much quicker than stacking every row
        return batches.repeat_rows(collate(list(rows)), size)
    # Collate functions often take rows apart, so each gets its own containers.
    with allocations.operators_unrecorded():
        return collate([longest.copy_of_row(rows[index % len(rows)]) for index in range(size)])
