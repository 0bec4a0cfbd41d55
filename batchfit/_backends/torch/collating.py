"""Puts rows that were read from a `DataLoader` together, as its collate function would."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch.utils.data import default_collate

from batchfit._backends.torch import allocations
from batchfit._backends.torch.longest import Found, copy_of_row, lengths_of
from batchfit._data import batches, rows
from batchfit._data.heaviest import Heaviest

Collate = Callable[[Any], Any]


def stack(listed: Sequence[Any]) -> Any:
    """The default collate function, under a name that does not vouch for the rows' shapes."""
    return default_collate([np.asarray(row) if _is_numbers(row) else row for row in listed])


def stack_beside_text(listed: Sequence[Any]) -> Any:
    """The default collate function passes strings on as they are, so with them rows may differ."""
    return stack(listed)


def _is_numbers(row: Any) -> bool:
    return isinstance(row, list) and all(isinstance(item, int | float) for item in row)


def stacks(collate: Collate) -> bool:
    return collate in (default_collate, stack)


def _collate(collate: Collate, at_hand: Sequence[Any], places: Any) -> Any:
    # Collate functions often take rows apart, so each gets its own containers.
    with allocations.operators_unrecorded():
        return collate([copy_of_row(at_hand[place]) for place in places])


def from_places(collate: Collate, at_hand: Sequence[Any]) -> Callable[[Any], Any]:
    """A function that makes a batch of the rows at some places."""
    if stacks(collate):  # taking from a stacked batch is much quicker than stacking every row
        return functools.partial(batches.take_rows, collate(list(at_hand)))
    return functools.partial(_collate, collate, at_hand)


def of_differing_rows(found: Found, collate: Collate, keeps_order: bool) -> rows.Rows:
    longest = found.longest.items()
    at_hand = [*longest, *found.heavy, *found.first]
    weights = [sum(lengths_of([row, row], collate)) for row in at_hand]
    heaviest = Heaviest(weights, range(len(longest)), found.weights, keeps_order)
    put_together = from_places(collate, at_hand)
    if sum(lengths_of([longest[0], at_hand[np.argmin(weights)]], collate)) < weights[0] or collate is stack_beside_text:
        return rows.by_weight(heaviest, put_together)

    def padded(size: int, draw: int) -> Any:
        """The longest rows set its shape, whatever the others are."""
        others = len(at_hand) - len(found.first) + rows.window(len(found.first), size, draw)
        return [*range(len(longest)), *others][:size] if draw > 0 else heaviest.batch(size)

    return rows.at_places(padded, put_together, has_other_batches=True, longest_index=found.index)
