"""torch's kinds of data: a `DataLoader`, and whatever can be put in one."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sized
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from batchfit._backends import registry
from batchfit._backends.torch import checks, collating, loaders, longest, orders, wrappers
from batchfit._core.errors import InputError
from batchfit._core.progress import Progress
from batchfit._data import batches, nodes, rows
from batchfit._data.columns import as_arrays, count_rows, is_list_of_columns
from batchfit._data.data import Data, Mismatch
from batchfit._data.scan import Scan, holds_prose
from batchfit._data.views import view_of
from batchfit._trial.oom import is_oom

#: The rows that are looked at for text.
_FEW_ROWS = 8


def as_tensor(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc":
        return torch.tensor(np.ascontiguousarray(leaf), device="cpu")
    return leaf


def from_sample(sample: Any) -> Data:
    return Data().with_sample(as_arrays(sample, "sample")).converted(as_tensor)


class Columns(Dataset):
    """Arrays in tuples and dicts, as a data set."""

    def __init__(self, columns: Any, name: str) -> None:
        self._columns = as_arrays(columns, name)
        self._rows = count_rows(self._columns, name)

    def __len__(self) -> int:
        return self._rows

    def __getitem__(self, index: int) -> Any:
        return nodes.map_leaves(lambda leaf: leaf[index] if self._is_column(leaf) else leaf, self._columns)

    def _is_column(self, leaf: Any) -> bool:
        return nodes.is_array(leaf) or isinstance(leaf, list | tuple)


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
    source = wrappers.inner_loader(source)
    if source is None or (sample is not None and _is_stream(source)):
        return from_sample(sample)
    refuse_stream(source, what)
    scan = Scan(progress, what, must_resize=False)
    is_rows = isinstance(source, list) and not is_list_of_columns(source)
    if is_rows or isinstance(source, Dataset) or (hasattr(source, "column_names") and isinstance(source, Sized)):
        # Rows in a list are as cheap to check as they are likely to be ragged. Most loops shuffle.
        shuffles = isinstance(source, Sized) and len(source) > 0 and not isinstance(source, IterableDataset)
        loader = DataLoader(source, 2, shuffles, collate_fn=collating.stack if is_rows else None)
        data = scanned(loader, scan, sample)
        if data.fixed:
            raise _cannot_stack(what)
        data = dataclasses.replace(data.unchecked(), batch_size=None)
    elif isinstance(source, DataLoader):
        data = scanned(source, scan, sample)
        if source.batch_sampler is not None and (reason := loaders.why_fixed(source)):
            data = data.unchecked().with_notes(f"rebatch() cannot apply this size to the {what} data: {reason}")
    else:
        data = scanned(as_arrays(source, f"the {what} data"), scan, sample)
        if data.arrays is not None and sample is None and holds_prose(batches.repeat_rows(data.arrays, _FEW_ROWS)):
            return for_call(Columns(data.arrays, f"the {what} data"), what, progress)
    if is_rows and _could_be_a_batch(source[0]):
        data = data.with_notes(f"each item of the {what} list was taken as one row; if they are batches, join them")
    if data.replay is not None:
        data = data.with_notes(
            f"the {what} data did not start over: if it is a stream, the rows read here are gone from it"
        )
    return data


def scanned(source: Any, scan: Scan, sample: Any) -> Data:
    data = registry.scanned(source, scan, as_arrays(sample, "sample"))
    return data.converted(as_tensor) if sample is not None or data.arrays is not None else data


def _could_be_a_batch(row: Any) -> bool:
    lengths = [len(leaf) if nodes.is_array(leaf) else 1 for leaf in nodes.leaves(row)]
    return len(lengths) > 1 and min(lengths) == max(lengths) > 1


def _cannot_stack(what: str) -> InputError:
    return InputError(
        f"The {what} rows differ in shape, and the default collate function cannot stack them. "
        "Pass a DataLoader whose collate_fn pads them."
    )


def ready_made(source: Any, scan: Scan, reason: str | None = None) -> Data:
    """Its `replay` stands in for the whole of `source`."""
    peeked = loaders.changed(source, persistent_workers=False) if isinstance(source, DataLoader) else source
    data = registry.ready_made(peeked, scan, reason)
    return dataclasses.replace(data, replay=data.replay and loaders.replay_of(source, data.replay, bool(data.rows)))


def from_loader(loader: Any, scan: Scan | None) -> Data:
    facts = (loaders.row_count(loader), loaders.batch_size_of(loader), loaders.drops_last(loader))
    data = Data(*facts, fixed=loaders.why_fixed(loader), source=loader)
    if scan and data.rows == 0:
        raise InputError(f"There are no rows in the {scan.what} data. Pass at least one.")
    if scan and data.fixed and (scan.must_resize or loader.batch_sampler is None):
        return ready_made(loader, scan, data.fixed)
    if not (scan and scan.needs_longest):
        return _resizable(data, loader, None)
    with registry.random_state_kept(loader):
        return _with_real_rows(data, loader, scan)


def _resizable(data: Data, loader: Any, read_before: checks.FirstBatches | None) -> Data:
    whole = loader if data.replay is None else view_of(loader, dataset=data.replay)

    def check(size: int, exact: bool) -> Mismatch | None:
        return checks.mismatch(loader, loaders.rebatch(loader, size), size, exact, read_before, data.replay is not None)

    return dataclasses.replace(data, resized=functools.partial(loaders.rebatch, whole), check=check)


def _with_real_rows(data: Data, loader: Any, scan: Scan) -> Data:
    found, collate = _read(loader, scan), loader.collate_fn
    is_stream = isinstance(loader.dataset, IterableDataset)
    first_rows = found.first if is_stream and not collating.stacks(collate) else ()
    data = dataclasses.replace(data, replay=found.replay, first_rows=first_rows)
    if collating.stacks(collate) and holds_prose(found.longest.items()[0]):
        if is_stream:
            data = data.with_notes(f"the {scan.what} texts were not compared; pass a batch of the longest as sample=")
        else:
            collate, scan = collating.stack_beside_text, Scan(scan.progress, scan.what)
            found = _read(loaders.changed(loader, collate_fn=collate), scan)
    if data.rows is None and is_stream:
        data = dataclasses.replace(data, rows=scan.rows, rows_at_least=scan.rows_at_least)
    if not longest.has_fixed_shapes(loaders.changed(loader, collate_fn=collate)):
        data = data.with_notes(*scan.notes(found.longest.vary))
    put_together = None if found.longest.vary and collating.stacks(collate) else _put_together(collate, found)
    if put_together is None:
        return _in_batches_of_one_shape(data, loader, found, scan)
    count = len(found.first)

    def read_before(size: int, most: int) -> list[Any]:
        with registry.random_state_kept(loader):
            starts = range(0, max(1, min(most * size, count - size + 1)), size)
            return [put_together(np.arange(start, start + size) % count) for start in starts]

    if found.longest.vary:
        trial_rows = collating.of_differing_rows(found, collate, orders.keeps_order(loader) and scan.complete)
    else:
        trial_rows = rows.in_order(count, put_together)
    return _resizable(dataclasses.replace(data, trial_rows=trial_rows), loader, read_before)


def _put_together(collate: collating.Collate, found: longest.Found) -> Callable[[Any], Any] | None:
    """None if the first rows cannot be stacked. Where memory is too short for it, half of them are let go."""
    while True:
        try:
            return collating.from_places(collate, found.first)
        except (RuntimeError, MemoryError) as error:
            if not is_oom(error):
                return None
            if len(found.first) == 1:
                raise
        del found.first[len(found.first) // 2 :]


def _in_batches_of_one_shape(data: Data, loader: Any, found: longest.Found, scan: Scan) -> Data:
    """Rows that cannot be stacked still train one at a time, or where a sampler puts like with like."""
    reason = "its rows differ in shape, and only its own batches can be stacked"
    if data.batch_size == 1:
        heaviest = [loader.collate_fn([row]) for row in found.longest.items()]
        return _resizable(
            dataclasses.replace(data, trial_rows=rows.as_they_are(heaviest, 1), fixed=reason), loader, None
        )
    if data.replay is not None:
        raise _cannot_stack(scan.what)
    try:
        return ready_made(loader, Scan(scan.progress, scan.what), reason)
    except RuntimeError as error:
        if is_oom(error):
            raise
        raise _cannot_stack(scan.what) from error


def _read(loader: Any, scan: Scan) -> longest.Found:
    with registry.random_state_kept(loader) as snapshot:
        is_stream = isinstance(loader.dataset, IterableDataset)
        found = longest.read_stream(loader, scan, snapshot) if is_stream else longest.read_indexed(loader, scan)
    if not found.longest.items():
        raise InputError(f"There are no rows in the {scan.what} data. Pass at least one.")
    return found
