"""Trial batches of any size, made of the data's largest rows.

The rows are fetched once and repeated, so a trial is never short and does not wait for the data set.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence, Sized
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from batchfit._backends.torch import allocations, loaders, longest
from batchfit._backends.torch.state import TorchSaver
from batchfit._core.errors import InputError
from batchfit._core.progress import Progress
from batchfit._data import batches
from batchfit._data.scan import Champions, Scan, holds_prose
from batchfit._trial.snapshot import Snapshot


@dataclasses.dataclass
class Source:
    make: Callable[[int], Any]
    rows: int | None = None
    batch_size: int | None = None
    drop_last: bool = False
    rows_at_least: int | None = None
    notes: list[str] = dataclasses.field(default_factory=list)
    #: Stands in for a data set that could not start over after it was looked at.
    replay: Any = None


def as_tensor(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc":
        return torch.tensor(np.ascontiguousarray(leaf))
    return leaf


def take(array: Any, indices: Any) -> Any:
    if not isinstance(array, torch.Tensor):
        return array[indices]
    return array.detach().index_select(0, torch.from_numpy(indices).to(array.device))


def from_sample(sample: Any) -> Source:
    template = batches.map_leaves(as_tensor, batches.as_arrays(sample, "sample"))
    batches.rows_in(template, "sample")
    return Source(lambda size: batches.repeat_rows(template, size, take))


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


def from_data(data: Any, what: str, progress: Progress, sample: Any = None) -> Source:
    """For the calls, which must leave the data as it was. `sample` is the worst batch, if the user knows it."""
    if sample is not None and _is_stream(data):
        return from_sample(sample)
    refuse_stream(data, what)
    is_rows = isinstance(data, list) and not batches.is_list_of_columns(data)
    if isinstance(data, DataLoader):
        source = from_loader(data, what, progress, sample)
    elif is_rows or isinstance(data, Dataset) or (hasattr(data, "column_names") and isinstance(data, Sized)):
        # Rows in a list are as cheap to check as they are likely to be ragged.
        loader = DataLoader(data, batch_size=2, collate_fn=_stack if is_rows else None)
        source = dataclasses.replace(from_loader(loader, what, progress, sample), batch_size=None)
    else:
        columns = batches.as_arrays(data, f"the {what} data")
        rows = batches.count_rows(columns, f"the {what} data")
        head = batches.repeat_rows(columns, min(rows, longest.FIXED_SHAPE_ROWS), take)
        if holds_prose(head):
            return from_data(Columns(columns, f"the {what} data"), what, progress, sample)
        source = dataclasses.replace(from_sample(head if sample is None else sample), rows=rows)
    if is_rows and _could_be_a_batch(data[0]):
        source.notes.append(f"each item of the {what} list was taken as one row; if they are batches, join them")
    if source.replay is not None:
        source.notes.append(
            f"the {what} data did not start over: if it is a stream, the rows read here are gone from it"
        )
    return source


def _could_be_a_batch(row: Any) -> bool:
    lengths = [len(leaf) if batches.is_array(leaf) else 1 for leaf in batches.leaves(row)]
    return len(lengths) > 1 and min(lengths) == max(lengths) > 1


def from_loader(loader: Any, what: str, progress: Progress, sample: Any = None) -> Source:
    rows = loaders.row_count(loader)
    if rows == 0:
        raise InputError(f"There are no rows in the {what} data. Pass at least one.")
    if loader.batch_sampler is None:
        loaders.rebatch(loader, 2)  # refuses, with the reason
    facts = Source(lambda _: None, rows, loaders.batch_size_of(loader), loaders.drops_last(loader))
    if sample is not None:
        return dataclasses.replace(facts, make=from_sample(sample).make)
    scan, champions, facts.replay = _look_through(loader, what, progress)
    if loader.collate_fn in (default_collate, _stack) and holds_prose(champions.items()[0]):
        if isinstance(loader.dataset, IterableDataset):
            facts.notes.append(f"the {what} texts were not compared; pass a batch of the longest as sample=")
        else:
            loader = loaders.changed(loader, collate_fn=_stack_beside_text)
            scan, champions, _ = _look_through(loader, what, progress)
    chosen = champions.items()
    stacks = loader.collate_fn in (default_collate, _stack)
    if stacks and champions.vary and (what, facts.batch_size) != ("validation", 1):
        raise InputError(
            f"The {what} rows differ in shape, and the default collate function cannot stack them. "
            "Pass a DataLoader whose collate_fn pads them."
        )
    if rows is None and isinstance(loader.dataset, IterableDataset):
        facts.rows, facts.rows_at_least = scan.rows, scan.rows_at_least
    if not longest.has_fixed_shapes(loader):
        facts.notes += scan.notes(champions.vary)
    facts.make = functools.partial(_collate, loader.collate_fn, chosen[:1] if stacks else chosen)
    return facts


def _look_through(loader: Any, what: str, progress: Progress) -> tuple[Scan, Champions, Any]:
    scan, champions = Scan(progress, what, None), Champions()
    with Snapshot([TorchSaver()]) as snapshot:
        snapshot.add_generators_of(loader)
        reader = longest.read_stream if isinstance(loader.dataset, IterableDataset) else longest.read_indexed
        replay = reader(loader, scan, champions, snapshot)
    if not champions.items():
        raise InputError(f"There are no rows in the {what} data. Pass at least one.")
    return scan, champions, replay


def _stack_beside_text(rows: Sequence[Any]) -> Any:
    """The default collate function passes strings on as they are, so with them rows may differ."""
    return _stack(rows)


def _stack(rows: Sequence[Any]) -> Any:
    """The default collate function, under a name that does not vouch for the rows' shapes."""
    return default_collate([np.asarray(row) if _is_numbers(row) else row for row in rows])


def _is_numbers(row: Any) -> bool:
    return isinstance(row, list) and all(isinstance(each, int | float) for each in row)


def _collate(collate: Callable[[Any], Any], rows: Sequence[Any], size: int) -> Any:
    if collate in (
        default_collate,
        _stack,
    ):  # repeating a stacked batch is much quicker than stacking every row
        return batches.repeat_rows(collate(list(rows)), size, take)
    # Collate functions often take rows apart, so each gets its own containers.
    with allocations.operators_unrecorded():
        return collate([longest.fresh(rows[index % len(rows)]) for index in range(size)])
