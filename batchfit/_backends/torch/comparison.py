"""The one check of a loss: the step runs on some rows together and on their pieces, and the two are compared."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, Protocol

import torch

from batchfit._backends import registry
from batchfit._backends.torch import loss_graph, sharding
from batchfit._backends.torch.anatomy import batch_norms_of
from batchfit._backends.torch.observing import folded
from batchfit._backends.torch.reduction import Labels, Reduction
from batchfit._backends.torch.rehearsal import WithoutDropout
from batchfit._backends.torch.restore_point import RestorePoint
from batchfit._backends.torch.statistics import Statistics
from batchfit._backends.torch.structure import Count, Node, Structure, copy_of_graph, structure_of
from batchfit._data.nodes import Batch, arrays_in
from batchfit._recovery.intact import fresh
from batchfit._recovery.way import BATCH_NORM_ROWS, Evidence
from batchfit._recovery.work import DoesNotAddUpError

#: Without a loss scale, small gradients vanish in float16.
_HALF_PRECISION_SCALE = 256
NO_GRADIENT = Evidence("the rows that were compared gave no gradient to go by", is_final=False)
PROMISED = Evidence(may_regroup=True, is_promised=True, reduction=Reduction(is_sum=True))
#: A module and the name of one of its attributes.
Attribute = tuple[Any, Any]
#: Each weight's, folded.
Gradients = dict[Any, Any]
_FEW = 64


class Step(Protocol):
    def loss_of(self, batch: Batch) -> Any: ...

    def is_promised(self, loss: Any) -> bool: ...

    def restore_point(self) -> RestorePoint: ...


@dataclasses.dataclass
class _Pass:
    graph: Node
    gradients: Gradients
    statistics: Statistics
    is_promised: bool
    #: For each cross entropy, by its path: how to count its labels in a batch.
    labels: dict[loss_graph.Path, Labels]
    has_class_weights: bool


def _labels_in(loss: Any, batch: Batch, versions: Sequence[int | None]) -> tuple[dict[loss_graph.Path, Labels], bool]:
    labels, has_class_weights = {}, False
    for path, node in loss_graph.head_of(loss):
        if not node.name().startswith("NllLoss") or (target := loss_graph.saved(node, "target")) is None:
            continue
        has_class_weights |= (is_weighted := loss_graph.saved(node, "weight") is not None)
        for place, (array, version) in enumerate(zip(arrays_in(batch), versions, strict=False)):
            is_target = torch.is_tensor(array) and (array.data_ptr(), array.numel()) == (
                target.data_ptr(),
                target.numel(),
            )
            if is_target and array._version == version and not is_weighted:
                ignored = node._saved_ignore_index  # which torch gives as an unsigned number
                labels[path] = Labels(place, ignored - 2**64 if ignored >= 2**63 else ignored)
    return labels, has_class_weights


def _outline(value: Any) -> Any:
    """A fingerprint of a tensor that has no graph, or of a few in a container. None for anything else."""
    if isinstance(value, tuple | list | dict) and 0 < len(value) <= _FEW:
        items = value.values() if isinstance(value, dict) else value
        return [found for item in items if type(item) is torch.Tensor and (found := _outline(item))] or None
    is_plain = type(value) is torch.Tensor and not (value.requires_grad or value.is_quantized or value.is_nested)
    return (value.shape, folded(value)) if is_plain and not sharding.is_freed(value) else None


def _is_same(one: Any, other: Any, tolerance: float) -> bool:
    if isinstance(one, list) and isinstance(other, list):  # one that grows with each pass is a log
        return len(one) != len(other) or all(_is_same(*pair, tolerance) for pair in zip(one, other, strict=True))
    if isinstance(one, tuple) and isinstance(other, tuple):
        return one[0] == other[0] and torch.allclose(one[1], other[1], rtol=tolerance**2, atol=0, equal_nan=True)
    return type(one) is type(other) and (one == other or one != one)


def gradients_of(loss: Any, weights: Sequence[Any], quiet: WithoutDropout) -> Gradients:
    """It leaves the weights without any."""
    with quiet:
        (loss * _HALF_PRECISION_SCALE if quiet.has_float16 else loss).backward()
    gradients = {weight: folded(weight.grad) for weight in weights if weight.grad is not None}
    for weight in gradients:
        weight.grad = None
    return gradients


def add_up(together: Gradients, apart: Sequence[Gradients], shares: Sequence[float], tolerance: float) -> bool:
    # Some gradients are 0 but for rounding, so each weight's is judged beside a typical one.
    typical = torch.stack([gradient.norm() for gradient in together.values()]).mean()
    counted = [(piece, share) for piece, share in zip(apart, shares, strict=True) if share]
    for weight in {weight for one in (together, *apart) for weight in one}:
        whole = together.get(weight, torch.zeros((), device="cpu"))
        total = sum(gradients[weight] * share for gradients, share in counted if weight in gradients)
        if not (whole - total).norm() <= tolerance * (whole.norm() + typical):
            return False
    return True


def _divisor_at(graph: Node, count: Count) -> float:
    node = functools.reduce(lambda node, edge: node.children[edge] or node, count.path, graph)
    return node.divisor or 0


class Comparison:
    """Compares a step on some rows with the same rows in pieces. No weight may have a gradient meanwhile."""

    def __init__(self, step: Step, model: torch.nn.Module, weights: Sequence[Any], counts_vary: bool = False) -> None:
        self._step, self._model, self._weights, self._counts_vary = step, model, weights, counts_vary
        self._quiet = WithoutDropout()
        #: Attributes that count the calls of the step, and so are to move only once for all parts.
        self.counters: list[Attribute] = []
        self.has_dormant_term = False

    def _state(self) -> dict[Attribute, Any]:
        """The numbers that a step may carry to the next. Metrics count rows, and are right in parts."""
        state = {(None, key): _outline(value) for key, value in self._step.restore_point().outside()}
        for module in self._model.modules():
            if not registry.is_instance(module, "torchmetrics", "Metric"):
                for name, value in (*vars(module).items(), *module._buffers.items()):
                    state[module, name] = value if type(value) in (int, float) else _outline(value)
        return {key: value for key, value in state.items() if value is not None and key[1] != "_buffers"}

    def _pass(self, given: Any, statistics: Statistics) -> _Pass | None:
        batch = fresh(given)
        arrays = arrays_in(batch)
        versions = [array._version if torch.is_tensor(array) else None for array in arrays]
        with self._quiet:
            with statistics:
                loss = self._step.loss_of(batch)
            if loss is None or loss.grad_fn is None:
                return None
            graph, labels = copy_of_graph(loss), _labels_in(loss, arrays, versions)
            is_promised = self._step.is_promised(loss)
        gradients = gradients_of(loss, self._weights, self._quiet)
        return _Pass(graph, gradients, statistics, is_promised, *labels)

    def evidence(self, batch: Batch, pieces: Sequence[Any], rows: Sequence[int]) -> Evidence:
        """`pieces` hold the rows of `batch` between them, so many each. Raises `DoesNotAddUpError`."""
        batch_norms = batch_norms_of(self._model)
        for layer in batch_norms:  # so that the rest of the step can be judged
            vars(layer).update(training=False, train=lambda mode=True: None)
        start, before = self._step.restore_point(), self._state()
        together = self._pass(batch, Statistics())
        totals = [float(gradient.norm()) for gradient in together.gradients.values()] if together else []
        if together is None or not 0 < sum(totals) < math.inf:
            return NO_GRADIENT
        after = self._state()
        start.rewind()
        statistics = [Statistics(together.statistics, count / sum(rows)) for count in rows]
        apart = [self._pass(pieces[0], statistics[0])]
        moved = {key: value for key, value in self._state().items() if type(value) is int}
        self.counters = [key for key, value in moved.items() if before.get(key, value) != value == after.get(key)]
        for piece, its_statistics in zip(pieces[1:], statistics[1:], strict=True):
            for module, name in self.counters:
                setattr(module, name, before[module, name])
            apart.append(self._pass(piece, its_statistics))
        evidence = self._judged(together, apart, rows)
        self._require_same_state(after)
        if batch_norms:
            drawback = "BatchNorm normalises each row by the others"
            return dataclasses.replace(evidence, drawback=drawback, least_rows=BATCH_NORM_ROWS)
        return evidence

    def _require_same_state(self, expected: dict[Attribute, Any]) -> None:
        names = {module: name for name, module in self._model.named_modules()}
        for (module, name), value in self._state().items():
            if not _is_same(value, expected.get((module, name)), self._quiet.tolerance):
                where = "a variable of the step" if module is None else f"{names[module]}.{name}".lstrip(".")
                raise DoesNotAddUpError(f"each pass changes {where}")

    def _judged(self, together: _Pass, passes: Sequence[_Pass | None], rows: Sequence[int]) -> Evidence:
        apart, tolerance = [one for one in passes if one], self._quiet.tolerance
        if len(apart) < len(passes):
            raise DoesNotAddUpError("the step gives no loss for some of its rows")
        structure = structure_of(together.graph, [one.graph for one in apart], rows, tolerance)
        statistics = together.statistics
        self.has_dormant_term = structure.has_dormant_term or statistics.has_dormant_term
        adds_up = functools.partial(add_up, together.gradients, [one.gradients for one in apart], tolerance=tolerance)
        if together.is_promised and not structure.counts and (self._quiet.most_drawn or adds_up([1] * len(rows))):
            return PROMISED
        if self._quiet.most_drawn > 1:  # one number may only decide whether to drop a layer
            raise DoesNotAddUpError("the step draws random numbers for the whole batch")
        if statistics.reach_the_rows or any(one.statistics.reach_the_rows for one in apart):
            raise DoesNotAddUpError("the step weighs or picks its rows by the others in their batch")
        if statistics.leave_extents_open([one.statistics for one in apart]):
            raise DoesNotAddUpError("the step goes by the largest or the least number in its batch")
        if structure.counts:
            total = _divisor_at(together.graph, first := structure.counts[0])
            if adds_up([_divisor_at(one.graph, first) / total for one in apart]):
                return self._of_counts(together, structure)
        elif statistics.has_adjusted_divisor or (statistics.has_read_a_count and structure.divides_by_one):
            raise DoesNotAddUpError("the loss divides by a count with a floor")
        elif adds_up([1] * len(rows)):
            return Evidence(may_regroup=True, reduction=Reduction(is_sum=True))
        elif adds_up([count / sum(rows) for count in rows]):
            if structure.has_unknown_reduction or statistics.has_read_a_count:
                raise DoesNotAddUpError("what the loss divides by cannot be seen")
            return Evidence(may_regroup=True, reduction=Reduction())
        raise DoesNotAddUpError("the gradients of some rows do not add up to that of those rows together")

    def _of_counts(self, together: _Pass, structure: Structure) -> Evidence:
        counts = tuple(structure.counts)
        follow_rows = all(count.follows_rows for count in counts) and not self._counts_vary
        may_regroup, are_on_host = follow_rows and not together.has_class_weights, all(c.on_host for c in counts)
        if are_on_host:
            reduction = Reduction(counts=counts)
            return Evidence(may_regroup=follow_rows, reduction=reduction if follow_rows else reduction.deferred())
        if len(counts) == 1 and (labels := together.labels.get(counts[0].path)):
            return Evidence(may_regroup=may_regroup, reduction=Reduction(count_of=labels, counts=counts))
        has_floor = together.statistics.has_adjusted_divisor
        waits = has_floor or len(counts) > 1
        return Evidence(
            drawback="the counts that the loss divides by may not add up over every batch" if waits else None,
            may_regroup=may_regroup,
            reduction=Reduction(counts=counts, is_deferred=True, has_floor=has_floor),
        )
