"""An already batched `tf.data.Dataset`: what it holds, and the same pipeline at another batch size."""

from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from batchfit._core.errors import InputError
from batchfit._data.batches import rows_in
from batchfit._data.data import Harm, Mismatch, other_rows


def _map(step: Any, data: Any) -> Any:
    parallel = getattr(step, "_num_parallel_calls", None)
    ordered = {"true": True, "false": False}.get(getattr(step, "_deterministic", ""))
    return data.map(step._map_func._func, num_parallel_calls=parallel, deterministic=ordered)


def _shuffle(step: Any, data: Any) -> Any:
    # `shuffle` would derive new seeds from the ones that are stored.
    variant = tf.raw_ops.ShuffleDatasetV3(
        input_dataset=data._variant_tensor,
        buffer_size=step._buffer_size,
        seed=step._seed,
        seed2=step._seed2,
        seed_generator=tf.raw_ops.DummySeedGenerator(),
        reshuffle_each_iteration=step._reshuffle_each_iteration,
        **data._flat_structure,
    )
    return tf.data.experimental.from_variant(variant, data.element_spec).with_options(data.options())


def _cache(step: Any, data: Any) -> Any:
    # A file would be read back at the old size.
    return data if step._filename.numpy() else data.cache()


#: Steps after the batching that mean the same at any batch size, and how to apply each again.
_REPEATABLE: dict[str, Callable[[Any, Any], Any]] = {
    "MapDataset": _map,
    "ParallelMapDataset": _map,
    "PrefetchDataset": lambda step, data: data.prefetch(int(step._buffer_size)),
    "RepeatDataset": lambda step, data: data.repeat(step._count),
    "OptionsDataset": lambda step, data: data.with_options(step.options()),
    "ShuffleDataset": _shuffle,
    "CacheDataset": _cache,
}
_CUTS = {"TakeDataset": "take", "SkipDataset": "skip"}
_BATCHING = ("BatchDataset", "ParallelBatchDataset", "PaddedBatchDataset")


def _kind(step: Any) -> str:
    return type(step).__name__.lstrip("_")


def _upstream(dataset: Any) -> Iterator[Any]:
    yield dataset
    for source in dataset._inputs():
        yield from _upstream(source)


def _count(dataset: Any) -> int | None:
    return count if (count := int(dataset.cardinality())) >= 0 else None


def has_fixed_shapes(dataset: Any) -> bool:
    specs = [spec for spec in tf.nest.flatten(dataset.element_spec) if hasattr(spec, "shape")]
    return all(
        spec.shape.rank is not None and spec.shape[1:].is_fully_defined() and spec.dtype != tf.string for spec in specs
    )


def for_peeking(dataset: Any) -> Any:
    """A twin to read from: each pass over a seeded shuffle would move the real one on to its next order."""
    seeded = any(_kind(step) == "ShuffleDataset" and (step._seed or step._seed2) for step in _upstream(dataset))
    if not seeded:
        return dataset
    try:
        serialized = dataset._as_serialized_graph(external_state_policy=tf.data.experimental.ExternalStatePolicy.IGNORE)
    except tf.errors.OpError:  # more than 2 GB in memory; training then starts from the second order
        return dataset
    graph = tf.compat.v1.GraphDef.FromString(serialized.numpy())
    shared = {node.input[4] for node in graph.node if node.op == "ShuffleDatasetV3"}
    for node in graph.node:
        if node.name in shared:
            node.op = "DummySeedGenerator"
            node.attr.clear()
    variant = tf.raw_ops.DatasetFromGraph(graph_def=graph.SerializeToString())
    return tf.data.experimental.from_variant(variant, dataset.element_spec)


def _shapes(dataset: Any) -> list[Any]:
    specs = tf.nest.flatten(dataset.element_spec)
    return [spec.shape for spec in specs if isinstance(spec, tf.TensorSpec) and spec.shape.rank is not None]


def first_batches(dataset: Any) -> Iterator[Any]:
    first_axes = {shape[0] if shape.rank else -1 for shape in _shapes(dataset)} - {None}
    is_batched = any(_kind(step) in (*_BATCHING, "GroupByWindowDataset") for step in _upstream(dataset))
    if (-1 in first_axes or len(first_axes) > 1) and not is_batched:
        raise InputError("The tf.data.Dataset yields single rows. Add .batch(32), or any size, to it.")
    return iter(for_peeking(dataset))


def _nearest_batchings(dataset: Any) -> Iterator[Any]:
    """The last batching step of each stream that goes into `dataset`."""
    if _kind(dataset) in _BATCHING:
        yield dataset
    elif _kind(dataset) != "UnbatchDataset":
        for source in dataset._inputs():
            yield from _nearest_batchings(source)


class Pipeline:
    """Resizes a `tf.data` pipeline by redoing its batching step and the later ones, as the user would have.

    Any other pipeline is split into rows and batched again.
    """

    def __init__(self, dataset: Any, first_batch: Any) -> None:
        if first_batch is None:
            raise InputError("The tf.data.Dataset yields no batch. Is it shorter than one, with drop_remainder=True?")
        self._dataset, self.batch_size = dataset, rows_in(first_batch)
        #: Every batch has the full size, and models may rely on that.
        self.drops_remainder = any(shape.rank and shape[0] is not None for shape in _shapes(dataset))
        #: `from_generator` may be given a generator that is running already, and what is drawn from that is lost.
        self.may_not_start_over = any(_kind(step) == "FlatMapDataset" for step in _upstream(dataset))
        #: Why it cannot be resized, if so.
        self.fixed: str | None = None
        step = dataset
        self._after: list[Any] = []
        while _kind(step) in (*_REPEATABLE, *_CUTS):
            self._after.insert(0, step)
            step = step._input_dataset
        self._batching: Any = step if _kind(step) in _BATCHING else None
        if self._batching is not None and self._follows_the_size():
            self.batch_size = int(step._batch_size)
            return
        self._batching = None
        sizes = sorted({int(batching._batch_size) for batching in _nearest_batchings(dataset)})
        if not all(shape[1:].is_fully_defined() for shape in _shapes(dataset)):
            self.fixed = f"its batches may differ in shape, and their padding cannot be redone from {_kind(step)} on"
        elif sizes and sizes != [self.batch_size] and not (len(sizes) == 1 and _count(dataset) == 1):
            self.fixed = f"its batches are put together from batches of {' and '.join(map(str, sizes))} rows"

    @property
    def is_regrouped(self) -> bool:
        return self._batching is None

    def mismatch(self, size: int, exact: bool) -> Mismatch | None:
        """Steps that are redone mean the same at any size, but for maps, which are tried."""
        drops = self.drops_remainder if self.is_regrouped else bool(self._batching._drop_remainder)
        try:
            resized = self.rebatch(size)
            user_rows = self.batch_size * (_count(self._dataset) or 0)
            if exact and drops and not 0 < user_rows == size * (_count(resized) or 0):
                return other_rows(size)
            if not any("Map" in _kind(step) for step in self._after) or self.is_regrouped:
                return None
            first = next(iter(for_peeking(resized)), None)
        except (ValueError, TypeError, tf.errors.OpError) as error:
            return Mismatch(f"at {size:,} a map after the batching fails ({type(error).__name__})", Harm.FAILURE)
        count = 0 if first is None else rows_in(first)
        is_all_there_is = (
            not drops and count < size and count == sum(1 for _ in for_peeking(self._single_rows()).take(size))
        )
        if count != size and not is_all_there_is:
            return Mismatch(f"asked for {size:,} rows, the pipeline yields {count:,}", Harm.FAILURE)
        return None

    def _follows_the_size(self) -> bool:
        kinds = [_kind(step) for step in self._after]
        reordered = next((index for index, kind in enumerate(kinds) if kind in ("ShuffleDataset", "RepeatDataset")), 0)
        if {"ShuffleDataset", "RepeatDataset"} & set(kinds) and set(_CUTS) & set(kinds[reordered:]):
            return False
        if not any("Map" in kind for kind in kinds):
            return True
        # A map may have the size built in, or turn a batch into another number of rows.
        size = 4 if int(self._batching._batch_size) == 2 else 2
        try:
            return rows_in(next(iter(for_peeking(self.rebatch(size))))) == size
        except (ValueError, TypeError, StopIteration, tf.errors.OpError):
            return False

    def _single_rows(self) -> Any:
        """What is batched. `take` and `skip` count batches, so they are moved here, where they count rows."""
        rows = self._batching._input_dataset
        for step in self._after:
            if _kind(step) in _CUTS:
                rows = getattr(rows, _CUTS[_kind(step)])(max(-1, int(step._count) * int(self._batching._batch_size)))
        return rows

    @property
    def rows(self) -> int | None:
        """Rows in one pass; None if that is not known or never ends."""
        if (batches := _count(self._dataset)) is None:
            return None
        if self._batching is not None and (rows := _count(single := self._single_rows())):
            return rows * batches // (_count(single.batch(self.batch_size, self._batching._drop_remainder)) or 1)
        return batches * self.batch_size

    @property
    def is_endless(self) -> bool:
        return int(self._dataset.cardinality()) == tf.data.INFINITE_CARDINALITY

    @property
    def distinct_rows(self) -> int | None:
        """Rows before any repeat: no batch needs to be larger."""
        repeats = [step for step in _upstream(self._dataset) if _kind(step) == "RepeatDataset"]
        if self._batching is None or not repeats:
            return self.rows
        before_batching = any(step is repeats[-1] for step in _upstream(self._batching))
        return _count((repeats[-1] if before_batching else self._batching)._input_dataset)

    def rebatch(self, size: int) -> Any:
        if (batching := self._batching) is None:
            return self._split_and_batch(size)
        rows, drop = self._single_rows(), batching._drop_remainder
        if _kind(batching) == "PaddedBatchDataset":
            data = rows.padded_batch(size, batching._padded_shapes, batching._padding_values, drop)
        else:
            data = rows.batch(size, drop, num_parallel_calls=getattr(batching, "_num_parallel_calls", None))
        for step in self._after:
            data = data if _kind(step) in _CUTS else _REPEATABLE[_kind(step)](step, data)
        return data

    def _split_and_batch(self, size: int) -> Any:
        data = self._dataset.unbatch()
        if self.drops_remainder and self.rows:
            data = data.apply(tf.data.experimental.assert_cardinality(self.rows))
        # Batches that merely happen to be full must not lose their remainder.
        dropped = any(_kind(step) in _BATCHING and bool(step._drop_remainder) for step in _upstream(self._dataset))
        return data.batch(size, drop_remainder=dropped and self.drops_remainder).prefetch(tf.data.AUTOTUNE)
