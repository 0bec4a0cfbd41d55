"""Weighs the batches of a regrouped update, so that each row counts as it did in the user's own."""

import contextlib
import enum
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from batchfit._backends import registry
from batchfit._data.splitting import CannotSplitError, cut, rows_of
from batchfit._hosts.overrides import Override
from batchfit._plan.run import Run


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
    trainer: Any, run: Run, own_size: int, weighing: Weighing, has_batch_norm: bool, stack: contextlib.ExitStack
) -> None:
    try:
        with registry.random_state_kept():
            rows_of_one = rows_of(run.data.batch(1))
    except CannotSplitError:
        return
    # A cut would part the rows of a pair, and might leave BatchNorm a single one.
    may_cut = rows_of_one == 1 and not has_batch_norm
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
