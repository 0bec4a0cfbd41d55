"""`map_batches`: inference in batches that are as large as there is room for."""

import collections
import functools
import gc
import itertools
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from batchfit._api.windows import Call, Row, in_sorted_windows
from batchfit._backends import registry
from batchfit._core.errors import InputError, warn
from batchfit._core.options import Options
from batchfit._data import array_ops, batches
from batchfit._data.array_ops import take
from batchfit._data.nodes import arrays_in, node_of, shape_of
from batchfit._recovery.gauge import Gauge, MemoryLimit
from batchfit._recovery.intact import fresh
from batchfit._recovery.pacing import Pacing
from batchfit._trial.oom import Verdict, classify, drop_tracebacks

#: More rows are no faster, and pass the size limit of some kernels.
_MOST_ROWS = 32_768
_MakeBatch = Callable[[list[Row]], Any]


def map_batches(
    function: Callable[[Any], Any],
    data: Any,
    *,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    max_batch_size: int | None = None,
    memory_limit: MemoryLimit = None,
    by_length: bool = False,
    verbose: bool = True,
) -> Iterator[Any]:
    """Call `function` on consecutive rows of `data`, in batches that fit, and yield what each call returns.

        vectors = np.concatenate(list(batchfit.map_batches(model.encode, texts)))

    Batches grow while there is room, and shrink for long rows and after an out-of-memory error. Every row is in
    exactly one call that succeeded.

    Args:
        function: `function(batch)`, in any framework.
        data: Arrays or tensors, alone or in tuples and dicts, which are sliced; a torch `Dataset`, whose rows are
            collated as a `DataLoader` would; or a list or any other iterable of rows, which come in lists.
        collate_fn: Makes a batch of a list of rows.
        max_batch_size: No batch is larger.
        memory_limit: What may be in use on the device, or on a CPU what one call may take: bytes, "24GiB" or "80%".
        by_length: Sort up to 1,024 rows at a time by their length, for a function that pads them. It must return an
            entry for each row. The entries of those rows are yielded together, in the rows' order.
        verbose: Warn at the first error that is survived.
    """
    options = Options(max_batch_size=max_batch_size, memory_limit=memory_limit, by_length=by_length)
    for name, given in (("function", function), ("collate_fn", collate_fn or list)):
        if not callable(given):
            raise InputError(f"{name}={given!r:.80} cannot be called. Pass a function of one batch.")
    rows, make_batch = _rows_of(data, collate_fn)
    pacing, gauge = Pacing(options.max_batch_size or _MOST_ROWS), Gauge(registry.devices_in_use, memory_limit)
    calls = _Calls(function, make_batch, pacing, gauge, verbose)
    numbered = (Row(index, *row) for index, row in enumerate(rows))
    return in_sorted_windows(calls.over, numbered) if by_length else calls.outputs(numbered)


def _rows_of(data: Any, collate: Callable[[list[Any]], Any] | None) -> tuple[Iterator[tuple[Any, int]], _MakeBatch]:
    """Each row with its weight."""
    registry.loaded()  # frameworks say how their tensors are cut
    if hasattr(data, "iloc") or _is_columns(data):
        return _rows_of_columns(data, collate)
    if registry.is_instance(data, "torch.utils.data", "DataLoader"):
        raise InputError(
            "A DataLoader yields batches, not rows. Pass loader.dataset, and collate_fn=loader.collate_fn."
        )
    if isinstance(data, str | bytes) or not (isinstance(data, Iterable) or hasattr(data, "__getitem__")):
        raise InputError(f"data={data!r:.80} has no rows. Pass a list, arrays, a Dataset or any iterable of rows.")
    if registry.is_instance(data, "torch.utils.data", "Dataset"):
        collate = collate or sys.modules["torch.utils.data"].default_collate
    rows = data if isinstance(data, Iterable) else map(data.__getitem__, range(len(data)))
    return ((row, max(1, batches.weight_of(row))) for row in rows), lambda chosen: (collate or list)(
        [row.value for row in chosen]
    )


def _is_columns(data: Any) -> bool:
    if shape_of(data) is not None:
        return bool(shape_of(data)) and not hasattr(data, "column_names")
    if isinstance(data, Mapping):
        return True
    return isinstance(data, tuple) and bool(data) and all(map(_is_made_of_columns, data))


def _is_column(value: Any) -> bool:
    holds_values = isinstance(value, tuple) and not any(shape_of(item) or node_of(item) for item in value)
    return isinstance(value, list) or holds_values


def _is_made_of_columns(value: Any) -> bool:
    """A record is not, since it has single values too."""
    node = node_of(value)
    return bool(shape_of(value) or isinstance(value, list) or (node and all(map(_is_made_of_columns, node.children))))


def _rows_of_columns(
    data: Any, collate: Callable[[list[Any]], Any] | None
) -> tuple[Iterator[tuple[Any, int]], _MakeBatch]:
    def apply(change: Callable[[Any], Any], value: Any = data, is_inner: bool = False) -> Any:
        node = None if is_inner and _is_column(value) else node_of(value)
        return node.rebuilt([apply(change, child, True) for child in node.children]) if node else change(value)

    columns: list[Any] = []
    apply(columns.append)
    lengths = {len(column) if _is_column(column) else (shape_of(column) or [None])[0] for column in columns}
    if len(lengths) != 1 or not isinstance(count := next(iter(lengths)), int):
        raise InputError(
            f"The columns of data have these numbers of rows: {sorted(lengths, key=str)}. Give each the same."
        )

    def row(index: int) -> Any:
        return apply(lambda column: getattr(column, "iloc", column)[index])

    def make_batch(rows: list[Row]) -> Any:
        places = [one.place for one in rows]
        if collate:
            return collate(list(map(row, places)))
        return apply(lambda column: _taken(getattr(column, "iloc", column), places))

    vary = any(_is_column(column) or None in (shape_of(column) or ()) or _holds_objects(column) for column in columns)
    weights = (max(1, batches.weight_of(row(index))) for index in range(count)) if vary else itertools.repeat(1, count)
    return ((None, weight) for weight in weights), make_batch


def _holds_objects(column: Any) -> bool:
    return getattr(getattr(column, "dtype", None), "kind", "") in ("O", "U", "S", "T")


def _taken(column: Any, places: list[int]) -> Any:
    if places == list(range(places[0], places[0] + len(places))):
        return array_ops.sliced(column, places[0], places[-1] + 1)
    return type(column)(column[place] for place in places) if _is_column(column) else take(column, np.array(places))


class _Calls:
    def __init__(
        self, function: Callable[[Any], Any], make_batch: _MakeBatch, pacing: Pacing, gauge: Gauge, may_warn: bool
    ) -> None:
        self._function, self._make_batch, self._pacing, self._gauge = function, make_batch, pacing, gauge
        self._may_warn = may_warn

    def outputs(self, rows: Iterator[Row]) -> Iterator[Any]:
        return map(operator.attrgetter("output"), self.over(rows, "All rows before it are done."))

    def over(self, rows: Iterator[Row], on_other_rows: str) -> Iterator[Call]:
        """Calls the function on the rows in their order, as many at a time as fit."""
        waiting: collections.deque[Row] = collections.deque()
        while chosen := _next_rows(waiting, rows, self._pacing):
            if call := self._tried(chosen, on_other_rows):
                for _ in chosen:
                    waiting.popleft()
                yield call
                del call
                continue
            gc.collect()
            if self._may_warn:
                self._may_warn = False
                failed = f"{len(chosen):,} rows from row {chosen[0].place:,} on ran out of memory"
                warn(f"{failed}. batchfit goes on with fewer at a time.")

    def _tried(self, rows: list[Row], on_other_rows: str) -> Call | None:
        callers_error, heaviest = sys.exception(), max(row.weight for row in rows)
        try:
            call, headroom = self._gauge.measure(functools.partial(self._finished, rows))
        except Exception as error:
            verdict = classify(error, ignoring=callers_error)
            if verdict is Verdict.MEMORY and len(rows) == 1:
                error.add_note(f"batchfit: row {rows[0].place:,} runs out of memory by itself. {on_other_rows}")
            if verdict is Verdict.UNRELATED or len(rows) == 1:
                raise
            drop_tracebacks(error, ignoring=callers_error)
            self._pacing.note_failure(len(rows), heaviest)
            return None
        self._pacing.note_success(len(rows), heaviest, headroom)
        return call

    def _finished(self, rows: list[Row]) -> Call:
        output = self._function(fresh(self._make_batch(rows)))  # it may change its batch, and then fail
        for array in arrays_in(output):
            if hasattr(array, "block_until_ready"):  # JAX raises only when a result is waited for
                array.block_until_ready()
        return Call(rows, output)


def _next_rows(waiting: collections.deque[Row], rows: Iterator[Row], pacing: Pacing) -> list[Row]:
    """They stay among the `waiting` until they are done."""

    def drawn() -> Iterator[Row]:
        for found in rows:
            waiting.append(found)
            yield found

    chosen: list[Row] = []
    heaviest, most = 0, 1
    for row in itertools.chain(list(waiting), drawn()):
        if row.weight > heaviest:
            if len(chosen) >= (most := pacing.rows_for(row.weight)):
                break
            heaviest = row.weight
        chosen.append(row)
        if len(chosen) >= most:
            break
    return chosen
