"""Makes the batches of trials out of real rows."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from batchfit._data import array_ops, batches, nodes
from batchfit._data.heaviest import LIKELY_EPOCHS, RARE_EPOCHS, Heaviest
from batchfit._data.nodes import Batch
from batchfit._data.scan import is_text

#: A draw is the number of one of the batches that trials can get at each size. Those from 0 up to this one start
#: at different places in the rows.
DRAWS = 8
#: These draws give the heaviest batches that a run is likely to draw, and not the heaviest that it could.
LIKELY_DRAWS = (-2, -1)
#: These give the heaviest that a long run would draw.
RARE_DRAWS = (-4, -3)
#: This draw gives the first draw's batch of half the size, twice over.
TWICE = -5


@dataclasses.dataclass(frozen=True)
class Rows:
    #: `batch(size, draw)` has exactly `size` rows. They are distinct while there are enough.
    batch: Callable[[int, int], Any]
    #: The draws that every trial runs: several where no one batch is the heaviest in every way.
    heavy_draws: tuple[int, ...] = (0,)
    #: Other draws give batches of the same shape with other content.
    has_other_batches: bool = False
    #: Set where batches are not padded, so that one long row does not make its whole batch heavy.
    unpadded: Heaviest | None = None
    #: `batch` knows the draw `TWICE`, since what it makes may not be cut into rows again.
    makes_twice: bool = False
    #: The index of the longest row in the data set, where rows differ.
    longest_index: Any = None


def _no_rows(size: int, draw: int) -> Any:
    raise NotImplementedError("only data that was scanned is asked for a batch")


NO_ROWS = Rows(_no_rows)


def window(count: int, size: int, draw: int) -> Any:
    """Places among `count` rows. A draw starts at the same row at every size."""
    return (max(0, draw) * count // DRAWS + np.arange(size)) % count


def at_places(places: Callable[[int, int], Any], put_together: Callable[[Any], Any], **facts: Any) -> Rows:
    """`put_together` makes a batch of the rows at some places, and `places(size, draw)` chooses those."""

    def batch(size: int, draw: int) -> Any:
        return put_together(np.tile(places(size // 2, 0), 2) if draw == TWICE else places(size, draw))

    return Rows(batch, makes_twice=True, **facts)


def in_order(count: int, put_together: Callable[[Any], Any]) -> Rows:
    """Rows of one shape, which trials take in their order."""
    return at_places(functools.partial(window, count), put_together, has_other_batches=count > 1)


def by_weight(heaviest: Heaviest, put_together: Callable[[Any], Any]) -> Rows:
    def places(size: int, draw: int) -> Any:
        epochs = RARE_EPOCHS if draw in RARE_DRAWS else LIKELY_EPOCHS
        return heaviest.likely(size, epochs)[draw % 2] if draw < 0 else heaviest.batch(size)

    return at_places(places, put_together, unpadded=heaviest)


def _text_length(value: object) -> int:
    return len(value) if isinstance(value, str | bytes) else 0  # a column may have missing values


def row_lengths(batch: Batch) -> list[Any]:
    """The rows' lengths in each column where they can differ within a batch: ragged tensors and text."""
    count, lengths = batches.rows_in(batch), []
    for leaf in nodes.leaves(batch):
        if hasattr(leaf, "row_lengths") and leaf.shape[0] == count:
            lengths.append(np.asarray(leaf.merge_dims(1, -1).row_lengths()))
        elif nodes.is_array(leaf) and leaf.shape[0] == count and is_text(leaf):
            lengths.append(np.vectorize(_text_length)(np.asarray(leaf)).reshape(count, -1).sum(1))
    return lengths


def _longest_places(lengths: Sequence[Any]) -> Any:
    return np.unique([column.argmax() for column in lengths])


def longest_of(batch: Batch) -> Any:
    """The whole batch, where its rows do not differ."""
    return batches.take_rows(batch, _longest_places(lengths)) if (lengths := row_lengths(batch)) else batch


def repeating(batch: Batch) -> Rows:
    longest = longest_of(batch)
    return Rows(lambda size, draw: batches.repeat_rows(longest, size))


def of_ragged(columns: Any, epoch: Sequence[int] | None = None, keeps_order: bool = False) -> Rows:
    """`epoch` has the weights of all rows, where `columns` has only some."""
    lengths = row_lengths(columns)
    weights = np.sum(lengths, axis=0)
    heaviest = Heaviest(weights, _longest_places(lengths), weights if epoch is None else epoch, keeps_order)
    return by_weight(heaviest, functools.partial(batches.take_rows, columns))


def of_arrays(columns: Any, shuffles: bool) -> Rows:
    if any(np.ptp(column) for column in row_lengths(columns)):
        return of_ragged(columns, keeps_order=not shuffles)
    count = batches.rows_in(columns)

    def batch(size: int, draw: int) -> Any:
        distinct = min(size, count)
        drawn = np.random.default_rng(abs(draw)).choice(count, distinct, replace=False)
        # Arrays on disk can be read only in rising order.
        taken = batches.take_rows(columns, np.sort(drawn if shuffles else window(count, distinct, draw)))
        return taken if distinct == size else batches.repeat_rows(taken, size)

    return Rows(batch, has_other_batches=count > 1)


def padded_to_the_longest(longest: Sequence[Any]) -> Rows:
    """A larger batch can hold the longest of every axis at once, though none of these batches did."""

    def widen(leaf: Any, *others: Any) -> Any:
        if isinstance(leaf, np.ndarray):
            for axis in range(1, leaf.ndim):
                leaf = leaf.take(range(max(array.shape[axis] for array in (leaf, *others))), axis, mode="wrap")
        return leaf

    as_arrays = (nodes.map_leaves(array_ops.as_numpy, longest_of(batch)) for batch in longest)
    return repeating(nodes.map_leaves(widen, *as_arrays))


def as_they_are(heaviest: Sequence[Any], user_size: int) -> Rows:
    """Gives trials ready-made batches, whose rows are repeated for another size."""

    def batch(size: int, draw: int) -> Any:
        chosen = heaviest[draw % len(heaviest)]
        return nodes.map_leaves(lambda leaf: leaf, chosen) if size == user_size else batches.repeat_rows(chosen, size)

    return Rows(batch, heavy_draws=tuple(range(len(heaviest))))
