"""How a loss reduces its rows, and from that, what each part of a batch counts for."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from batchfit._backends.torch import loss_graph
from batchfit._backends.torch.structure import Count
from batchfit._core.errors import InputError
from batchfit._core.options import LossReduction
from batchfit._data.nodes import Batch, arrays_in
from batchfit._recovery.parts import Part
from batchfit._recovery.work import DoesNotAddUpError


class CountsVaryError(DoesNotAddUpError):
    """A count that has followed the rows so far does not."""


@dataclasses.dataclass(frozen=True)
class Labels:
    """Counts what cross entropy does, where its target is an array of the batch."""

    place: int
    ignored: int

    def __call__(self, batch: Batch) -> Any:
        return (arrays_in(batch)[self.place] != self.ignored).sum()


@dataclasses.dataclass(frozen=True)
class Reduction:
    """The default is a mean over the rows."""

    is_sum: bool = False
    #: What the loss divides by, where that can be had from a batch beforehand.
    count_of: Callable[[Any], Any] | None = None
    #: Its divisors in the graph. If the loss is deferred, only a part's forward pass tells its count.
    counts: tuple[Count, ...] = ()
    is_deferred: bool = False
    #: The divisor may have a floor, so that a part with nothing to count would seem to have something.
    has_floor: bool = False

    @classmethod
    def declared(cls, loss_reduction: LossReduction) -> "Reduction | None":
        if callable(loss_reduction):
            return cls(count_of=loss_reduction)
        return None if loss_reduction == "auto" else cls(is_sum=loss_reduction == "sum")

    @property
    def kind(self) -> object:
        return self.is_sum, self.count_of, self.is_deferred, [(count.path, count.name) for count in self.counts]

    def deferred(self) -> "Reduction":
        """A copy that reads its counts from each part. A Python number as divisor may be `max(1, count)`."""
        return dataclasses.replace(self, is_deferred=True, has_floor="Div" in self.counts[0].name)

    def read_counts(self, loss: Any) -> list[Any]:
        """Empty where they are inside a compiled graph, and the batch or its rows tell."""
        nodes = [loss_graph.node_at(loss, count.path, count.name) for count in self.counts]
        if None not in nodes:
            return list(map(loss_graph.divisor_of, nodes))
        if self.is_deferred or not loss_graph.is_compiled(loss):
            raise DoesNotAddUpError("the count that the loss divides by cannot be read from its graph")
        return []

    def regrouped_share(self, loss: Any, batch: Batch, rows: int, recipe_rows: int) -> float:
        """The weight of a batch with more or fewer rows than the user's. It may wait for the device."""
        if self.is_sum:
            return 1
        counts = self.read_counts(loss) or ([self.count_of(batch)] if self.count_of else [])
        if not all(
            math.isclose(float(now), seen.per_row * rows) for now, seen in zip(counts, self.counts, strict=False)
        ):
            raise DoesNotAddUpError("the loss divides by a count that no longer follows the rows")
        return rows / recipe_rows


class Shares:
    """Weighs the parts of one batch in order. Only a loss with several counts, or a floor, waits for the device."""

    def __init__(self, reduction: Reduction, batch: Part) -> None:
        self.reduction, self._batch = reduction, batch
        self._first: Sequence[float] = ()
        self._total = _checked(reduction.count_of(batch.batch)) if reduction.count_of else None

    def of(self, loss: Any, part: Part) -> Any:
        """A number, or a tensor on the device. Deferred shares are right but for a factor: see `correction`."""
        reduction = self.reduction
        if reduction.is_sum:
            return 1
        if reduction.count_of:
            return _ratio(reduction.count_of(part.batch), self._total, loss)
        counts = reduction.read_counts(loss)
        if not reduction.is_deferred:
            if not self._are_as_at_first([count / part.rows for count in counts]):
                raise CountsVaryError("the loss divides by a count that does not follow the rows")
            return part.rows / self._batch.rows
        if reduction.has_floor and float(counts[0]) <= 1:
            raise DoesNotAddUpError("the loss divides by a count with a floor, and a part has nothing to count")
        if len(counts) > 1 and not self._are_as_at_first([float(count) / (float(counts[0]) or 1) for count in counts]):
            raise DoesNotAddUpError("the terms of the loss divide by different counts")
        if torch.is_tensor(counts[0]):
            _mute_if_empty(loss_graph.node_at(loss, reduction.counts[0].path, reduction.counts[0].name), counts[0])
        # Beside the count that is expected, so that gradients in half precision have their usual size.
        return _ratio(counts[0], reduction.counts[0].per_row * self._batch.rows, loss)

    def _are_as_at_first(self, ratios: Sequence[float]) -> bool:
        self._first = self._first or ratios
        return all(math.isclose(now, first, rel_tol=1e-6) for now, first in zip(ratios, self._first, strict=False))


def correction(shares: Sequence[Any]) -> Any:
    """What makes deferred shares add up to one."""
    total: Any = sum(shares)
    return (1 / total).where(total != 0, 0) if torch.is_tensor(total) else 1 / total if total else 0


def weighted(loss: Any, share: Any) -> Any:
    """A part that has nothing to average over gives NaN, and counts for nothing."""
    return (
        (loss * share).where(share != 0, 0) if torch.is_tensor(share) else loss * share if share else loss.new_zeros(())
    )


def _ratio(count: Any, total: Any, loss: Any) -> Any:
    if not torch.is_tensor(count):
        return count / (total or 1)
    count = count.detach().reshape(()).to(loss.device, torch.promote_types(loss.dtype, torch.float32))
    return (count / total).where(count != 0, 0)


def _mute_if_empty(node: Any, count: Any) -> None:
    """An empty part's backward pass would divide zero by zero, except in unweighted cross entropy."""
    if node.name().startswith("DivBackward") or loss_graph.saved(node, "weight") is not None:
        node.register_hook(
            lambda given, _: tuple(part if part is None else part.where(count != 0, 0) for part in given)
        )


def _checked(count: Any) -> Any:
    if not (
        count.numel() == 1 if torch.is_tensor(count) else hasattr(count, "__float__") and not getattr(count, "ndim", 0)
    ):
        raise InputError(f"loss_reduction(batch) must give the batch's count as one number, and gave {count!r:.80}.")
    return count
