"""Keras's kinds of data, which come in ready-made batches: a `PyDataset` and a generator."""

import dataclasses
import inspect
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from batchfit._backends import registry
from batchfit._backends.keras import regrouping
from batchfit._core.errors import InputError
from batchfit._data import batches
from batchfit._data.data import Data, longest_batches, padded_to_the_longest
from batchfit._data.scan import Scan, extents, spread_over


def from_py_dataset(dataset: Any, scan: Scan | None) -> Data:
    with registry.random_state_kept(dataset) as snapshot:
        attributes = dict(vars(dataset))  # cursors, and orders that are drawn on first use
        snapshot.on_restore(lambda: vars(dataset).update(attributes))
        resizer = regrouping.Resizer(dataset)
        first = resizer.sampled[0]
        data = Data(resizer.rows, resizer.batch_size, longest=first, resized=resizer.resized)
        # Nothing in a PyDataset declares its shapes, so only a scan can tell that no late batch is longer.
        if not (scan and scan.needs_longest and any(extents(first))):
            return data
        scan.total = resizer.rows
        indices = spread_over(dataset.num_batches) if resizer.rows else itertools.count()
        found = longest_batches((dataset[index] for index in indices), scan)
    if not resizer.follows_attribute:
        resizer.require_one_shape([first, *found.items()])
    return dataclasses.replace(data, longest=padded_to_the_longest(found), notes=scan.notes(found.vary))


def from_generator(stream: Iterator[Any], scan: Scan) -> Data:
    """The batches that are drawn here are kept, and come first in the resized generator."""
    # A generator may fill the same buffers again, so what is kept is a copy.
    copies = (
        batches.map_leaves(lambda leaf: np.array(leaf) if isinstance(leaf, np.ndarray) else leaf, batch)
        for batch in stream
    )
    drawn = list(itertools.islice(copies, 2))
    if not drawn:
        raise InputError(f"The {scan.what} generator is empty. Make a new one.")
    data = Data(batch_size=batches.rows_in(drawn[0]), longest=drawn[0])
    if scan.needs_length:
        scan.kept_bytes_per_row = batches.nbytes(drawn[0]) / batches.rows_in(drawn[0])
        scan.seen = sum(map(batches.rows_in, drawn))
        drawn += scan.over((batch, batches.rows_in(batch)) for batch in copies)
        data = dataclasses.replace(data, rows=scan.rows, rows_at_least=scan.rows_at_least)
    fix = "Pad them to one shape, or use a PyDataset with a `batch_size` attribute, or tf.data's padded_batch."
    regrouping.require_one_shape(drawn, f"The {scan.what} generator", fix)
    return dataclasses.replace(data, resized=lambda size: regrouping.regroup(regrouping.replayed(drawn, stream), size))


def refuse_generator(source: Any, what: str) -> None:
    if inspect.isgenerator(source):
        raise InputError(
            f"The {what} data is a generator, and rows drawn from it for trials would be lost. "
            f"Pass one batch as {batches.ARGUMENT_FOR_A_BATCH[what]}, or use the BatchFit callback, which hands those "
            "rows on to fit."
        )
