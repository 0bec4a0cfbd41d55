"""Sees whether an update stays the same when its rows come in other batches."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from batchfit._backends.torch.collating import from_places
from batchfit._data.batches import take_rows
from batchfit._data.nodes import arrays_in
from batchfit._hosts.transformers.weighing import Weighing, corrections

#: The losses that the batches of one update hand to the backward pass.
Losses = Callable[[Sequence[Any]], list[float]]
#: Some values of each weight's gradient, after the batches of one update, whose losses get those factors.
Gradients = Callable[[Sequence[Any], Sequence[float]], list[Any]]
_IGNORED = -100
#: Rows are compared whole and in at least so many batches, which then differ in their padding and their classes.
_PIECES = 4
#: Gradients in half precision differ by about 1% with the shape of their batch.
_ROUNDING = 0.03
#: The ways of weighing differ by a third or more, so this leaves room for any rounding.
_TOLERANCE = 0.1


class Examples:
    """Some real rows. A batch of them is collated by itself, since its padding may be part of what the model sees."""

    def __init__(self, rows: Sequence[Any], collate: Callable[[Any], Any]) -> None:
        self.count, self.batch = len(rows), from_places(collate, rows)
        whole, again = self.batch(range(self.count)), self.batch(range(self.count))
        pairs = zip(arrays_in(whole), arrays_in(again), strict=True)
        if not all(torch.equal(one, other) for one, other in pairs if torch.is_tensor(one)):
            # Masks that are drawn at random can be compared only within one draw.
            self.batch = lambda places: take_rows(whole, np.asarray(places))


def _tokens_in(batch: Any) -> int | None:
    labels: Any = batch.get("labels") if isinstance(batch, Mapping) else None
    has_tokens = torch.is_tensor(labels) and labels.ndim > 1 and not labels.is_floating_point()
    return int(labels.ne(_IGNORED).sum()) if has_tokens else None


def weighing_of(losses: Losses, examples: Examples) -> Weighing:
    place = max(range(examples.count), key=lambda place: _tokens_in(examples.batch([place])) or 0)
    one_row, two_rows = examples.batch([place]), examples.batch([place, place])
    (alone,), has_tokens = losses([one_row]), _tokens_in(one_row) is not None

    def is_as_alone(total: float) -> bool:
        return math.isclose(total, alone, rel_tol=_TOLERANCE)

    twice = sum(losses([one_row, one_row]))
    if alone and is_as_alone(twice / 2) and not has_tokens:
        is_a_mean = is_as_alone(losses([two_rows])[0])
        return Weighing.SUMMED_BATCHES if is_a_mean else Weighing.OTHER
    if not (alone and is_as_alone(twice)):
        return Weighing.OTHER
    if not has_tokens:
        return Weighing.BATCHES if is_as_alone(2 * losses([one_row, two_rows])[0]) else Weighing.ITEMS
    # A loss on images may ignore another label, and would take this one for an index out of range.
    if "input_ids" not in one_row and _IGNORED not in one_row["labels"]:
        return Weighing.OTHER
    all_padding = {**one_row, "labels": torch.full_like(one_row["labels"], _IGNORED)}
    return Weighing.ITEMS if is_as_alone(losses([one_row, all_padding])[0]) else Weighing.OTHER


def keeps_the_update(gradients: Gradients, examples: Examples, own_size: int, weighing: Weighing) -> bool:
    """Whether they give the same gradients in several batches as in one. Class weights and left padding do not."""
    places, size = range(examples.count), min(own_size, math.ceil(examples.count / _PIECES))
    pieces = [places[start : start + size] for start in places[::size]]
    rows = list(map(len, pieces))
    factors = [1.0] * len(rows) if weighing is Weighing.ITEMS else corrections(rows, examples.count, weighing)
    together, apart = gradients([examples.batch(places)], [1]), gradients(list(map(examples.batch, pieces)), factors)
    # Some gradients are 0 but for rounding, so each weight's is judged beside a typical one.
    typical = torch.stack([gradient.norm() for gradient in together]).mean()
    pairs = zip(together, apart, strict=True)
    return all((one - other).norm() <= _ROUNDING * (one.norm() + typical) for one, other in pairs)
