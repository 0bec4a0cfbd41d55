"""What a survey shows: whether a batch may be run in parts, and what its layers keep for the backward pass.

Keras reduces a compiled loss itself, from a value for each row. So parts add up if the step is Keras's own, and the
model and the loss function are seen to keep their rows apart. In any other step the model's layers are recomputed.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import keras

from batchfit._backends.keras import layer_internals, probing
from batchfit._backends.keras.layer_internals import is_built_in
from batchfit._backends.keras.survey import Call, Survey
from batchfit._backends.keras.terms import Term
from batchfit._recovery.activations import Activations
from batchfit._recovery.way import BATCH_NORM_ROWS, Evidence, Recomputed

_STEP_METHODS = ("train_step", "compute_loss", "compute_loss_and_updates", "compute_metrics")


@dataclasses.dataclass(frozen=True)
class Reduction:
    """The default is a mean over the rows."""

    is_sum: bool = False
    #: The user's function for what the loss of a batch divides by.
    count_of: Callable[[Any], Any] | None = None
    #: A mask or weights decide that, and only a part's forward pass tells.
    is_counted: bool = False


def overridden_methods(model: keras.Model) -> list[str]:
    """The methods of a train step that the user has written."""
    present = (name for name in _STEP_METHODS if hasattr(keras.Model, name))
    return [
        name for name in present if getattr(getattr(model, name), "__func__", None) is not getattr(keras.Model, name)
    ]


class Findings:
    """`rows` is the length of the first axis in the batch that was surveyed."""

    def __init__(self, model: keras.Model, survey: Survey, rows: int) -> None:
        self._model, self._survey, self._rows = model, survey, rows
        self._apart: dict[Call, bool] = {}

    def _has_rows(self, call: Call) -> bool:
        return bool(call.inputs) and all(self._starts_with_rows(spec.shape) for spec in (*call.inputs, *call.outputs))

    def _starts_with_rows(self, shape: Sequence[int | None]) -> bool:
        """TensorFlow loses track of their number in some layers."""
        return tuple(shape[:1]) in ((self._rows,), (None,)) and None not in shape[1:]

    def _is_apart(self, call: Call) -> bool:
        """Whether the call keeps its rows apart, BatchNorm aside. If so, the calls inside it need no probe."""
        if call not in self._apart:
            self._apart[call] = self._has_rows(call) and call.may_recompute and probing.keeps_rows_apart(call)
            if self._apart[call]:
                self._apart |= {inner: self._has_rows(inner) for inner in call.walk()}
        return self._apart[call]

    def evidence(self) -> Evidence:
        model, step, terms = self._model, self._survey.step, self._survey.terms
        if any(call.adds_loss for call in step.walk()):
            return Evidence("a layer adds a loss of its own, which may not add up over the rows")
        if refusal := self._why_terms_do_not_add_up(terms):
            return Evidence(refusal)
        call = step.children[0]
        if not self._mixes_no_rows(call):
            return Evidence("the model may mix the rows of a batch, draw noise for it or carry state")
        reduction = Reduction(is_sum=terms[0].reduction == "sum", is_counted=terms[0].count is not None)
        evidence = Evidence(may_regroup=reduction == Reduction(), reduction=reduction)
        if _has_batch_norm(call):
            drawback = "BatchNorm normalises each row by the others"
            return dataclasses.replace(evidence, drawback=drawback, least_rows=BATCH_NORM_ROWS)
        for metric in layer_internals.compiled_metrics(model):
            if not _adds_up(metric, terms):
                return dataclasses.replace(evidence, drawback=f"the metric {metric.name} would see one part at a time")
        return evidence

    def _mixes_no_rows(self, call: Call) -> bool:
        """A part needs no second pass, so the model may be one that cannot be recomputed."""
        is_pure = not any(inner.is_impure for inner in call.walk())
        return is_pure and self._has_rows(call) and probing.keeps_rows_apart(call)

    def _why_terms_do_not_add_up(self, terms: list[Term]) -> str | None:
        compiled = layer_internals.compiled_losses(self._model)
        if not terms or any(type(loss).__call__ is not keras.Loss.__call__ for loss in compiled):
            return "what the loss divides by cannot be seen"
        for term in terms:
            has_rows = self._starts_with_rows(term.shape) and term.reduction not in (None, "none")
            if not (has_rows and term.loss in compiled and _is_of_each_row(term)):
                return f"the loss {term.loss.name} goes by the whole batch, and not by each row"
        sums = {term.reduction == "sum" for term in terms}
        has_penalty = any(weight.regularizer is not None for weight in self._model.trainable_weights)
        if len(sums) > 1 or (True in sums and has_penalty):
            return "the loss mixes terms that are summed over the rows with terms that are not"
        if len(terms) > 1 and any(term.count is not None for term in terms):
            return "the terms of the loss divide by different counts"
        return None

    def activations(self, rows: int) -> Activations:
        """What a batch of `rows` keeps for the backward pass. A shared layer gets what suits all of its calls."""
        step, scale = self._survey.step, rows / self._rows
        calls = list(step.walk())[1:]
        not_whole = {(call.name, call.place) for call in calls if not call.may_recompute}
        not_by_rows = {(call.name, call.place) for call in calls if not self._can_run_by_rows(call)}

        def of(call: Call) -> Activations:
            children, key = list(map(of, call.children)), (call.name, call.place)
            kept = call.nbytes * scale + sum(child.kept for child in children)
            is_graph = bool(children) and len({(child.name, bool(child.layers)) for child in children}) == 1
            is_graph = is_graph and [child.place for child in call.children] == list(range(len(children)))
            return Activations(
                call.name,
                calls=1,
                kept=kept,
                inputs=sum(spec.nbytes for spec in call.inputs) * scale,
                peak=kept,
                rows=0 if key in not_by_rows else rows,
                may_recompute=key not in not_whole,
                children=_grouped(children) if is_graph else children,
                is_sequence=is_graph,
                layers=None if call.place is None else (call.place, call.place + 1),
            )

        return of(step)

    def allowed(self, modules: Sequence[Recomputed]) -> tuple[Recomputed, ...]:
        """The part of an earlier choice of modules that can still be recomputed exactly."""

        def calls_of(module: Recomputed) -> list[Call]:
            places = range(*module.layers) if module.layers else [None]
            return [call for call in self._survey.step.walk() if call.name == module.name and call.place in places]

        return tuple(
            module if all(map(self._can_run_by_rows, calls_of(module))) else Recomputed(module.name, module.layers)
            for module in modules
            if all(call.may_recompute for call in calls_of(module))
        )

    def _can_run_by_rows(self, call: Call) -> bool:
        return self._is_apart(call) and not (_has_batch_norm(call) or any(inner.adds_loss for inner in call.walk()))


def _is_of_each_row(term: Term) -> bool:
    is_known = all(map(is_built_in, (type(term.loss), getattr(term.loss, "fn", keras.Loss))))
    return probing.is_of_each_row(term.loss.call, term.arguments, is_known)


def _adds_up(metric: Any, terms: Sequence[Term]) -> bool:
    """Keras's own count their rows, but for those that average what a function gives."""
    if (function := layer_internals.function_of(metric)) is None or not is_built_in(type(metric)):
        return is_built_in(type(metric))
    return any(probing.is_of_each_row(function, term.arguments, is_built_in(function.func)) for term in terms)


def _has_batch_norm(call: Call) -> bool:
    return any(probing.is_batch_norm(inner.operation) and inner.written for inner in call.walk())


def _grouped(nodes: list[Activations]) -> list[Activations]:
    """Consecutive nodes that keep their rows apart can take their rows a few at a time together."""
    groups: list[Activations] = []
    for by_rows, run in itertools.groupby(nodes, lambda node: bool(node.rows)):
        first, *others = members = list(run)
        if not (by_rows and others) or len(members) == len(nodes):
            groups += members
            continue
        assert first.layers
        kept, layers = math.fsum(node.kept for node in members), (first.layers[0], first.layers[0] + len(members))
        groups.append(
            dataclasses.replace(first, kept=kept, peak=kept, children=members, is_sequence=True, layers=layers)
        )
    return groups
