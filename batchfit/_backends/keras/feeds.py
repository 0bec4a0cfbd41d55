"""Each input of `fit`: its length, its largest rows, and itself at another batch size."""

from __future__ import annotations

import dataclasses
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import numpy as np

from batchfit._backends import registry
from batchfit._backends.keras import regrouping
from batchfit._backends.keras.state import KerasSaver
from batchfit._backends.keras.steps import as_numpy, take
from batchfit._core.errors import InputError
from batchfit._core.progress import Progress
from batchfit._data import batches
from batchfit._data.scan import Champions, Scan, extents, is_text, spread_over
from batchfit._trial.snapshot import Snapshot

_TEMPLATE_ROWS = 8


@dataclasses.dataclass
class Feed:
    #: A few of the largest rows, laid out as the train step gets them.
    template: Any
    #: The data at another size; None for arrays, which `fit` batches by itself.
    resized: Callable[[int], Any] = lambda _: None
    rows: int | None = None
    rows_at_least: int | None = None
    batch_size: int | None = None
    drop_last: bool = False
    #: A loader collates its own rows, so its batches are not repeats of the template.
    collate: Callable[[int], Any] | None = None
    notes: list[str] = dataclasses.field(default_factory=list)
    #: Data that was given as whole arrays.
    arrays: Any = None


def preserving() -> Snapshot:
    return Snapshot([KerasSaver(), *registry.savers()])


def feed_of(data: Any, what: str, progress: Progress, sample: Any = None, needs_length: bool = True) -> Feed:
    """`sample` is the worst batch, if the user knows it. A generator is read, and the feed replays it."""
    lineage = {kind.__name__ for kind in type(data).__mro__}
    scan = Scan(progress, what, None)
    if isinstance(data, Iterator) and not isinstance(data, keras.utils.PyDataset):
        feed = _from_generator(data, scan, needs_length)  # not rewound: the rows that were drawn are kept
    else:
        with preserving() as snapshot:
            snapshot.add_generators_of(data)
            if isinstance(data, keras.utils.PyDataset):
                feed = _from_py_dataset(data, scan, sample is None, snapshot)
            elif "DatasetV2" in lineage:
                feed = _from_pipeline(data, scan, sample is None, needs_length)
            elif "DataLoader" in lineage and "torch" in str(type(data).__mro__):
                feed = _from_loader(data, scan, sample)
            else:
                feed = from_arrays(data, f"the {what} data")
    return (
        feed
        if sample is None
        else dataclasses.replace(feed, template=from_arrays(sample, "sample").template, collate=None)
    )


def from_arrays(data: Any, name: str) -> Feed:
    columns = data if any(hasattr(leaf, "iloc") for leaf in batches.leaves(data)) else batches.as_arrays(data, name)
    if not any(map(batches.is_array, batches.leaves(columns))):
        raise InputError(
            f"batchfit cannot resize {name}, a {type(data).__name__}. It takes arrays and tensors, a tf.data.Dataset, "
            "a PyDataset, a torch DataLoader or a generator."
        )
    rows = batches.count_rows(columns, name)
    return Feed(_largest_rows(tuple(columns) if isinstance(columns, list) else columns), rows=rows, arrays=columns)


def _largest_rows(batch: Any) -> Any:
    """Rows differ only in ragged tensors and in text."""
    rows, lengths = batches.rows_in(batch), []
    for leaf in batches.leaves(batch):
        if hasattr(leaf, "row_lengths"):
            lengths.append(np.asarray(leaf.merge_dims(1, -1).row_lengths()))
        elif batches.is_array(leaf) and is_text(leaf):
            lengths.append(np.vectorize(len)(np.asarray(leaf)).reshape(rows, -1).sum(1))
    indices = np.unique([each.argmax() for each in lengths]) if lengths else np.arange(min(rows, _TEMPLATE_ROWS))

    def pick(leaf: Any) -> Any:
        return as_numpy(take(leaf, indices) if batches.is_array(leaf) and leaf.shape[0] == rows else leaf)

    return batches.map_leaves(pick, batch)


def _scan_batches(stream: Iterable[Any], scan: Scan) -> Champions:
    champions = Champions()
    for batch in scan.over((each, batches.rows_in(each)) for each in stream):
        champions.offer(batch, extents(batch))
    return champions


def _padded_to_the_largest(champions: Champions) -> Any:
    """A larger batch can hold the longest of every axis at once, though no batch that was seen did."""
    templates = [_largest_rows(each) for each in champions.items()]

    def widen(leaf: Any, *others: Any) -> Any:
        if isinstance(leaf, np.ndarray):
            for axis in range(1, leaf.ndim):
                leaf = leaf.take(range(max(each.shape[axis] for each in (leaf, *others))), axis, mode="wrap")
        return leaf

    return keras.tree.map_structure(widen, *templates) if len(templates) > 1 else templates[0]


def _from_pipeline(dataset: Any, scan: Scan, find_longest: bool, needs_length: bool) -> Feed:
    from batchfit._backends.tensorflow.pipelines import Pipeline, has_fixed_shapes

    pipeline = Pipeline(dataset)
    feed = Feed(_largest_rows(pipeline.first_batch), pipeline.rebatch, batch_size=pipeline.batch_size)
    feed.drop_last = pipeline.drops_remainder
    feed.rows = scan.total = pipeline.rows or pipeline.distinct_rows
    find_longest = find_longest and not has_fixed_shapes(dataset)
    count = feed.rows is None and needs_length and not pipeline.is_endless
    if find_longest or count:
        champions = _scan_batches(pipeline.twin, scan)
        if count:
            feed.rows, feed.rows_at_least = scan.rows, scan.rows_at_least
        if find_longest:
            feed.template, feed.notes = _padded_to_the_largest(champions), scan.notes(champions.vary)
    return feed


def _from_py_dataset(dataset: Any, scan: Scan, find_longest: bool, snapshot: Snapshot) -> Feed:
    attributes = dict(vars(dataset))  # cursors, and orders that are drawn on first use
    snapshot.on_restore(lambda: vars(dataset).update(attributes))
    resizer = regrouping.Resizer(dataset)
    feed = Feed(_largest_rows(resizer.sampled[0]), resizer.resized, resizer.rows, batch_size=resizer.batch_size)
    # Nothing in a PyDataset declares its shapes, so only a look can tell that no late batch is longer.
    if find_longest and any(extents(resizer.sampled[0])):
        scan.total = resizer.rows
        indices = spread_over(dataset.num_batches) if resizer.rows else itertools.count()
        champions = _scan_batches((dataset[index] for index in indices), scan)
        if not resizer.follows_attribute:
            resizer.require_one_shape([resizer.sampled[0], *champions.items()])
        feed.template, feed.notes = _padded_to_the_largest(champions), scan.notes(champions.vary)
    feed.template = tuple(feed.template) if isinstance(feed.template, list) else feed.template
    return feed


def _from_loader(loader: Any, scan: Scan, sample: Any) -> Feed:
    from batchfit._backends.torch import batches as sources
    from batchfit._backends.torch import loaders

    loaders.rebatch(loader, 2)  # refuses now, if it ever will
    source = sources.from_loader(loader, scan.what, scan.progress, sample)
    whole = loader if source.replay is None else loaders.changed(loader, dataset=source.replay)

    def collate(size: int) -> Any:
        return batches.map_leaves(as_numpy, source.make(size))

    facts = (source.rows, source.rows_at_least, source.batch_size, source.drop_last)
    return Feed(collate(2), lambda size: loaders.rebatch(whole, size), *facts, collate, source.notes)


def _from_generator(stream: Iterator[Any], scan: Scan, needs_length: bool) -> Feed:
    # A generator may fill the same buffers again, so what is kept is a copy.
    copies = (
        batches.map_leaves(lambda leaf: np.array(leaf) if isinstance(leaf, np.ndarray) else leaf, each)
        for each in stream
    )
    drawn = list(itertools.islice(copies, 2))
    if not drawn:
        raise InputError(f"The {scan.what} generator is empty. Make a new one.")
    size = batches.rows_in(drawn[0])
    if needs_length:
        scan.kept_bytes_per_row = batches.nbytes(drawn[0]) / size
        scan.seen = sum(map(batches.rows_in, drawn))
        drawn += scan.over((each, batches.rows_in(each)) for each in copies)
    fix = "Pad them to one shape, or use a PyDataset with a `batch_size` attribute, or tf.data's padded_batch."
    regrouping.require_one_shape(drawn, f"The {scan.what} generator", fix)
    feed = Feed(_largest_rows(drawn[0]), batch_size=size)
    feed.resized = lambda new_size: regrouping.regroup(regrouping.replayed(drawn, stream), new_size)
    if needs_length:
        feed.rows, feed.rows_at_least = scan.rows, scan.rows_at_least
    return feed


def refuse_generator(data: Any, what: str) -> None:
    if inspect.isgenerator(data):
        raise InputError(
            f"The {what} data is a generator, and rows drawn from it for trials would be lost. "
            f"Pass one batch as {batches.ARGUMENT_FOR_A_BATCH[what]}, or use the BatchFit callback, which hands those "
            "rows on to fit."
        )
