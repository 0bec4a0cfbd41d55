"""Sees whether an update stays the same when its rows come in other batches, and makes it so where weights can."""

import contextlib
import enum
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from batchfit._data.batches import repeat_rows
from batchfit._data.splitting import CannotSplitError, rows_of
from batchfit._hosts.overrides import Override
from batchfit._recovery.parts import Slice

#: The losses that the batches of one update hand to the backward pass.
Losses = Callable[[Sequence[Any]], list[float]]
#: Some values of each weight's gradient, after the batches of one update, whose losses get those factors.
Gradients = Callable[[Sequence[Any], Sequence[float]], list[Any]]
_IGNORED = -100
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


def weighing_of(losses: Losses, one_row: Any) -> Weighing:
    (alone,), two_rows = losses([one_row]), repeat_rows(one_row, 2)

    def is_as_alone(total: float) -> bool:
        return math.isclose(total, alone, rel_tol=_TOLERANCE)

    twice = sum(losses([one_row, one_row]))
    labels: Any = one_row.get("labels") if isinstance(one_row, Mapping) else None
    has_tokens = torch.is_tensor(labels) and labels.ndim > 1 and not labels.is_floating_point()
    if alone and is_as_alone(twice / 2) and not has_tokens:
        is_a_mean = is_as_alone(losses([two_rows])[0])
        return Weighing.SUMMED_BATCHES if is_a_mean else Weighing.OTHER
    if not (alone and is_as_alone(twice)):
        return Weighing.OTHER
    if not has_tokens:
        return Weighing.BATCHES if is_as_alone(2 * losses([one_row, two_rows])[0]) else Weighing.ITEMS
    # A loss on images may ignore another label, and would take this one for an index out of range.
    if "input_ids" not in one_row and _IGNORED not in labels:
        return Weighing.OTHER
    all_padding = {**one_row, "labels": torch.full_like(labels, _IGNORED)}
    return Weighing.ITEMS if is_as_alone(losses([one_row, all_padding])[0]) else Weighing.OTHER


def keeps_the_update(gradients: Gradients, batch: Any, weighing: Weighing) -> bool:
    """Whether real rows give the same gradients in two batches as in one. Class weights, for one, do not."""
    try:
        whole = Slice.of(batch)
    except CannotSplitError:
        return True
    halves = whole.split(2)
    rows = [half.rows for half in halves]
    factors = [1.0] * len(rows) if weighing is Weighing.ITEMS else corrections(rows, whole.rows, weighing)
    together, apart = gradients([batch], [1]), gradients([half.batch for half in halves], factors)
    # Some gradients are 0 but for rounding, so each weight's is judged beside a typical one.
    typical = torch.stack([gradient.norm() for gradient in together]).mean()
    pairs = zip(together, apart, strict=True)
    return all((one - other).norm() <= _ROUNDING * (one.norm() + typical) for one, other in pairs)


def corrections(rows: Sequence[int], own_size: int, weighing: Weighing) -> list[float]:
    """For batches that all count the same: the factors with which their rows count as in batches of `own_size`."""
    total = sum(rows)
    own_batches, last_starts = math.ceil(total / own_size), (total - 1) // own_size * own_size

    def weight_up_to(row: int) -> float:
        return min(row, last_starts) / own_size + max(0, row - last_starts) / (total - last_starts)

    scale = len(rows) / own_batches if weighing is Weighing.BATCHES else 1
    edges = itertools.pairwise([0, *itertools.accumulate(rows)])
    return [(weight_up_to(stop) - weight_up_to(start)) * scale for start, stop in edges]


def weigh_as_the_own_run(trainer: Any, own_size: int, weighing: Weighing, run: contextlib.ExitStack) -> None:
    factors: list[float] = []

    def draw(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        batches, tokens = original(*args, **kwargs)
        with contextlib.suppress(CannotSplitError):
            factors[:] = corrections(list(map(rows_of, batches)), own_size, weighing) if batches else []
        return batches, tokens

    def step(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        factor = factors.pop(0) if factors else 1

        def compute_loss(compute: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            loss = compute(*args, **kwargs)
            return (loss[0] * factor, *loss[1:]) if isinstance(loss, tuple) else loss * factor

        with contextlib.nullcontext() if abs(factor - 1) < 1e-9 else Override(trainer, "compute_loss", compute_loss):
            return original(*args, **kwargs)

    run.enter_context(Override(trainer, "get_batch_samples", draw))
    run.enter_context(Override(trainer, "training_step", step))
