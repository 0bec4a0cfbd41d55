"""Sees whether an update stays the same when its rows come in other batches, and makes it so where weights can."""

import contextlib
import enum
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from batchfit._backends.torch.collating import from_places
from batchfit._data.batches import take_rows
from batchfit._data.nodes import arrays_in
from batchfit._data.splitting import CannotSplitError, cut, rows_of
from batchfit._hosts.overrides import Override
from batchfit._plan.run import Run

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


class Weighing(enum.Enum):
    """What counts for the same in an update."""

    #: Each token, or each row, whichever batch it is in.
    ITEMS = enum.auto()
    #: Each batch, whose loss is a mean over its rows.
    BATCHES = enum.auto()
    #: The same, but their losses add up: the trainer counts on the model to divide them, and it does not.
    SUMMED_BATCHES = enum.auto()
    #: Something that depends on the batch, as a mean over its own tokens or class weights does.
    OTHER = enum.auto()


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


def _last_batch_starts(total: int, size: int) -> int:
    return (total - 1) // size * size


def corrections(rows: Sequence[int], own_size: int, weighing: Weighing, batches: int | None = None) -> list[float]:
    """For batches that all count the same: the factors with which their rows count as in batches of `own_size`.

    `batches` is how many the trainer has drawn, if some have been cut since.
    """
    total = sum(rows)
    own_batches, last_starts = math.ceil(total / own_size), _last_batch_starts(total, own_size)

    def weight_up_to(row: int) -> float:
        return min(row, last_starts) / own_size + max(0, row - last_starts) / (total - last_starts)

    scale = (batches or len(rows)) / own_batches if weighing is Weighing.BATCHES else 1
    edges = itertools.pairwise([0, *itertools.accumulate(rows)])
    return [(weight_up_to(stop) - weight_up_to(start)) * scale for start, stop in edges]


def _pieces(rows: Sequence[int], own_size: int) -> list[list[int]]:
    """The rows of each batch. In an epoch's short last batch a row counts for more, so those rows are set apart."""
    edge = _last_batch_starts(sum(rows), own_size) if sum(rows) % own_size else 0
    spans = itertools.pairwise([0, *itertools.accumulate(rows)])
    return [[edge - start, stop - edge] if start < edge < stop else [stop - start] for start, stop in spans]


def weigh_as_the_own_run(
    trainer: Any, run: Run, own_size: int, weighing: Weighing, stack: contextlib.ExitStack
) -> None:
    try:
        rows_of_one = rows_of(run.data.batch(1))
    except CannotSplitError:
        return
    # A cut would part the rows of a pair, and might leave BatchNorm a single one.
    may_cut = rows_of_one == 1 and not any(average.follows_batches for average in run.averages)
    #: For each batch that is still to come in this update, the rows and the factor of each of its pieces.
    to_come: list[list[tuple[int, float]]] = []

    def draw(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        batches, tokens = original(*args, **kwargs)
        to_come.clear()
        with contextlib.suppress(CannotSplitError):
            if rows := list(map(rows_of, batches)):
                pieces = _pieces(rows, own_size) if may_cut else [[count] for count in rows]
                flat = list(itertools.chain(*pieces))
                factors = iter(corrections(flat, own_size * rows_of_one, weighing, len(rows)))
                to_come.extend([(count, next(factors)) for count in counts] for counts in pieces)
        return batches, tokens

    def step(original: Callable[..., Any], model: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
        def weighed(piece: Any, factor: float) -> Any:
            with _loss_times(factor, trainer):
                return original(model, piece, *args, **kwargs)

        (first, factor), *others = to_come.pop(0) if to_come else [(0, 1.0)]
        if not others:
            return weighed(batch, factor)
        ((second, its_factor),) = others
        rows = first + second
        return weighed(cut(batch, rows, 0, first), factor) + weighed(cut(batch, rows, first, rows), its_factor)

    stack.enter_context(Override(trainer, "get_batch_samples", draw))
    stack.enter_context(Override(trainer, "training_step", step))


def _loss_times(factor: float, trainer: Any) -> contextlib.AbstractContextManager[Any]:
    def compute_loss(compute: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        loss = compute(*args, **kwargs)
        return (loss[0] * factor, *loss[1:]) if isinstance(loss, tuple) else loss * factor

    return contextlib.nullcontext() if abs(factor - 1) < 1e-9 else Override(trainer, "compute_loss", compute_loss)
