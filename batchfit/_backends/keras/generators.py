"""A generator of batches, from which nothing may be lost."""

import dataclasses
import inspect
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from batchfit._backends.keras import regrouping
from batchfit._backends.ready_made import MOST_BATCHES_DRAWN_AHEAD, Survey, counted, regrouping_check
from batchfit._core.errors import InputError
from batchfit._data import batches, nodes
from batchfit._data.data import Data
from batchfit._data.scan import Scan


def from_generator(stream: Iterator[Any], scan: Scan) -> Data:
    """The batches that are drawn here are kept, and come first in the resized generator."""
    # A generator may fill the same buffers again, so what is kept is a copy.
    copies = (
        nodes.map_leaves(lambda leaf: np.array(leaf) if isinstance(leaf, np.ndarray) else leaf, batch)
        for batch in stream
    )
    scan.progress.streams_drawn_from += 1
    drawn = list(itertools.islice(copies, 2))
    if not drawn:
        raise InputError(f"The {scan.what} generator is empty. Make a new one.")
    size = batches.rows_in(drawn[0])
    # No further than the first epoch, after which the user's code may change what it yields.
    data, survey = Data(batch_size=size), Survey(min(scan.epoch_batches or 2**31, MOST_BATCHES_DRAWN_AHEAD)).see(drawn)
    if scan.needs_length:
        scan.kept_bytes_per_row = batches.nbytes(drawn[0]) / size
        scan.seen = sum(map(batches.rows_in, drawn))
        drawn += scan.over(counted(copies))
        survey.see(drawn[2:])
        data = dataclasses.replace(data, rows=scan.rows, rows_at_least=scan.rows_at_least)
    while not (survey.pool.is_full or scan.needs_length) and (more := list(itertools.islice(copies, 1))):
        drawn += more
        survey.see(more)

    def resized(new_size: int) -> Iterator[Any]:
        whole = regrouping.replayed(drawn, stream)
        return whole if new_size == data.batch_size else regrouping.regroup(whole, new_size)

    if reason := survey.why_not_cut():
        data = survey.as_fixed(dataclasses.replace(data, rows=data.rows and survey.count * size), reason)
    else:
        data = dataclasses.replace(data, trial_rows=survey.rows(), check=regrouping_check(survey, size))
    return dataclasses.replace(data, resized=resized, replay=stream)


def refuse_generator(source: Any, what: str) -> None:
    if inspect.isgenerator(source):
        raise InputError(
            f"The {what} data is a generator, and rows drawn from it for trials would be lost. "
            f"Pass one batch as {batches.ARGUMENT_FOR_A_BATCH[what]}, or use the BatchFit callback, which hands those "
            "rows on to fit."
        )
