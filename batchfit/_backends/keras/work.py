"""A Keras train step as the executor's work."""

import contextlib
import dataclasses
import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from batchfit._backends.keras import checking, internals, layer_internals, steps
from batchfit._backends.keras.checking import Findings, Reduction
from batchfit._backends.keras.known import Known
from batchfit._backends.keras.probe import GradientProbe
from batchfit._backends.keras.step_functions.base import Protection, StepFunction, can_update_apart
from batchfit._core.errors import InputError
from batchfit._core.text import in_one_line
from batchfit._data.batches import CannotSplitError
from batchfit._data.nodes import Batch, arrays_in, shape_of
from batchfit._recovery import activations
from batchfit._recovery.intact import fresh
from batchfit._recovery.merging import Rules
from batchfit._recovery.parts import Part, Slice, Uncut
from batchfit._recovery.probe import Probe, Seen
from batchfit._recovery.way import Evidence, Recomputed, Way
from batchfit._recovery.work import Context, DoesNotAddUpError, Work
from batchfit._trial.oom import drop_tracebacks, poisons_the_device

#: XLA keeps less than a trace shows, so a block saves less. Each miss would cost a compilation. Tuned on a CPU.
_UNDER_XLA = 0.5


class TrainStep(Work):
    can_recompute = True

    def __init__(self, function: StepFunction, known: Known, batch: Batch) -> None:
        self._function, self._known, self._batch, self._model = function, known, batch, function.model
        self._has_updated = self._has_looked_for_changes = self._is_undone = False
        self._reduction = Reduction()
        self._forget_parts()

    def _forget_parts(self) -> None:
        self._total: Any = None
        #: A part that has nothing to count may give NaN. Its gradients serve only if the whole batch has nothing.
        self._uncounted: tuple[Any, float] | None = None
        #: What each part counts for, and what it would have added to each loss in the logs.
        self._counts: list[float] = []
        self._added: list[Any] = []

    def as_part(self, batch: Batch) -> Part:
        return self._function.as_part(batch)

    def has_batch_norm(self) -> bool:
        return bool(internals.batch_norms_of(self._model))

    def compares_numbers(self) -> bool:
        return False

    @property
    def goes_by_trust(self) -> bool:
        return self._known.loss_reduction != "auto"

    def probe(self) -> Probe | None:
        whole, scratch = self._whole(), TrainStep(self._function, self._known, self._batch)
        if self.goes_by_trust or self.evidence(whole, whole.rows).rules_out(Way()):
            return None

        def run(batch: Batch) -> Any:
            with scratch.in_parts():
                return scratch.run(Slice.of(batch), whole, Rules())

        return GradientProbe(self._function, run, lambda batch: self._activations(Slice.of(batch)).kept)

    @contextlib.contextmanager
    def adding_up_a_cut(self, batch: Part, seen: Seen) -> Iterator[None]:
        try:
            with self._function.undoing_failed_parts():
                yield
        except DoesNotAddUpError:
            self._forget_parts()
            raise

    def survives_errors(self) -> bool:
        return self._function.protection is not Protection.NONE or not self._function.uses_xla

    def may_fit_unprotected(self) -> bool:
        """Whether a step that the executor gave up on might fit without the means to undo it."""
        return self._function.protection is not Protection.NONE and self._is_undone and not self._counts

    def whole(self) -> Any:
        function = self._function
        is_apart = function.protection is Protection.UPDATES_APART or self._has_updated
        function.before_step(updates=not is_apart)
        if not is_apart:
            return function.whole(self._batch)
        logs, gradients, _ = function.without_update(self._batch, [1.0], counts=False)
        if not self._has_updated:
            function.update(gradients, 1.0)
        return logs

    def after_error(self, error: Exception) -> Context:
        function = self._function
        self._is_undone = False
        function.go_back(error)
        self._is_undone = True
        if function.protection is Protection.KEEPS_STATE and can_update_apart(self._model):  # which takes less memory
            function.protection = Protection.UPDATES_APART
        self._has_updated = self._has_updated or self._function.has_updated()
        return contextlib.nullcontext()

    def _look_for_changes(self) -> None:
        if not self._has_looked_for_changes:
            self._known.look_for_changes()
        self._has_looked_for_changes = True

    def _findings(self, part: Part) -> Findings | None:
        """Surveys a few rows, or else all of them, as a model with a built-in batch size needs."""
        self._look_for_changes()
        shapes = tuple((shape_of(array) or ())[1:] for array in arrays_in(part.batch))
        if shapes not in self._known.findings and not self.survey_failure:
            # A number of rows that no other axis can be taken for.
            unlike = next((rows for rows in (3, 2, 5, 7) if not any(rows in shape for shape in shapes)), 3)
            samples = (part.chunks(rows)[0] for rows in (unlike, 2, 1, part.rows))
            if findings := next(filter(None, map(self._surveyed, {one.rows: one for one in samples}.values())), None):
                self._known.findings, self.survey_failure = {shapes: findings}, ""
        return self._known.findings.get(shapes)

    def _surveyed(self, part: Part) -> Findings | None:
        callers_error, batch = sys.exception(), fresh(part.batch)
        try:
            survey = self._function.survey(batch)
        except Exception as error:
            if poisons_the_device(error):
                raise
            drop_tracebacks(error, ignoring=callers_error)
            self.survey_failure = f"{type(error).__name__}: {in_one_line(error):.160}"
            return None
        return Findings(self._model, survey, (shape_of(arrays_in(batch)[0]) or (1,))[0] or 1)

    def evidence(self, batch: Part, rows: int) -> Evidence:
        self._look_for_changes()
        arrays = len(arrays_in(self._batch))
        evidence = self._known.evidence.get(arrays) or self._checked(batch)
        if evidence.is_final:
            self._known.evidence[arrays] = evidence
        return evidence

    def evidence_for_regrouping(self, batch: Batch, pieces: Sequence[Any]) -> Evidence:
        return self.evidence(self.as_part(batch), 1)

    def _checked(self, batch: Part) -> Evidence:
        word, model = self._known.loss_reduction, self._model
        if steps.has_ranks():
            return Evidence("the step talks to the other ranks")
        if word != "auto":
            reduction = Reduction(count_of=word) if callable(word) else Reduction(is_sum=word == "sum")
            return Evidence(may_regroup=word == "mean", reduction=reduction)
        if methods := checking.overridden_methods(model):
            return Evidence(f"what your own {methods[0]} makes of the rows cannot be seen")
        if (findings := self._findings(batch)) is None:
            return Evidence(f"the step fails on a part ({self.survey_failure})", is_final=False)
        with self._function.reading():
            evidence = findings.evidence()
        local = self._function.local_batches(batch.batch)
        if evidence.least_rows > 1:  # under `DataParallel` BatchNorm sees the rows of all devices
            least = math.ceil(evidence.least_rows * batch.rows / max(map(_rows_in, local)))
            evidence = dataclasses.replace(evidence, least_rows=max(2, least))
        is_replicated = len(local) > 1
        if is_replicated and not evidence.refusal and evidence.reduction.is_counted:
            return Evidence("each replica's loss divides by a count of its own")
        return evidence

    def _activations(self, part: Part) -> activations.Activations:
        if (findings := self._findings(part)) is None:
            return activations.Activations("")
        with self._function.reading():
            return findings.activations(part.rows)

    def modules_to_recompute(self, part: Part, share: float) -> tuple[tuple[Recomputed, ...], float]:
        factor = _UNDER_XLA if self._function.uses_xla else 1
        modules, left = activations.within_share(self._activations(part), share * factor)
        return modules, left / factor

    def modules_within(self, batch: Part, rows: int) -> tuple[Recomputed, ...] | None:
        return activations.within_rows(self._activations(batch), rows, for_all_layers=False)

    @contextlib.contextmanager
    def recomputing(self, way: Way) -> Iterator[None]:
        self._function.recomputed = self._still_exact(way.recomputed) if way.recomputed else ()
        yield
        if self._has_looked_for_changes:  # what the step has changed itself is no news
            self._known.note_settings()

    def _still_exact(self, modules: tuple[Recomputed, ...]) -> tuple[Recomputed, ...]:
        self._look_for_changes()
        if not self._known.has_changed:
            return modules
        findings = next(iter(self._known.findings.values()), None) or self._findings(self._whole())
        with self._function.reading():
            return findings.allowed(modules) if findings else ()

    def _whole(self) -> Part:
        try:
            return self.as_part(self._batch)
        except CannotSplitError as reason:
            return Uncut(self._batch, str(reason))

    def in_parts(self) -> Context:
        self._averages = [
            weight for layer in internals.batch_norms_of(self._model) for weight in layer.non_trainable_weights
        ]
        return contextlib.nullcontext()

    def _shares(self, part: Part, rows: Any, batch: Part) -> list[float]:
        """What the part, whose `rows` these are, is expected to count for on each replica."""
        pairs = zip(self._function.local_batches(rows), self._function.local_batches(batch.batch), strict=True)
        if self._reduction.is_sum:
            return [1.0 for _ in pairs]
        count = self._reduction.count_of or _rows_in
        counts = ((_number(count(of_part)), _number(count(whole))) for of_part, whole in pairs)
        return [of_part / whole if whole else part.rows / batch.rows for of_part, whole in counts]

    def run(self, part: Part, batch: Part, rules: Rules) -> Any:
        function, self._reduction = self._function, self.evidence(batch, part.rows).reduction
        rows, is_counted = fresh(part.batch), self._reduction.is_counted
        shares = self._shares(part, rows, batch)
        # BatchNorm's statistics move with the first part alone, as on the first of several GPUs.
        averages = self._averages if self._counts else []
        at_start, before = function.values_of(averages), self._logged_losses()
        function.before_step(updates=False)
        logs, gradients, count = function.without_update(rows, shares, is_counted)
        count = float(count) if is_counted else max(shares)
        in_the_loss = max(shares) if function.is_built_in_step else 1
        if count:
            self._total, self._uncounted = function.added(self._total, gradients, count / in_the_loss), None
        elif self._total is None:
            self._uncounted = gradients, 1 / (in_the_loss or 1)
        function.set_values(averages, at_start)
        self._counts.append(count)
        self._note_losses(before)
        return logs

    def _note_losses(self, before: Any) -> None:
        """Notes the part's own loss, and takes it out of the logs again."""
        after = self._logged_losses()
        self._logged = np.pad(before, [(0, len(after) - len(before)), (0, 0)])  # the first step makes some
        self._added.append(after - self._logged)
        self._function.set_values(self._tracked(), self._logged.ravel().tolist())

    @property
    def _trackers(self) -> list[Any]:
        """Keras weighs a part's loss by its rows, where it knows them. That is right for a single mean over them."""
        trackers = layer_internals.loss_trackers(self._model)
        return [] if self._reduction == Reduction() and len(trackers) < 2 else trackers

    def _tracked(self) -> list[Any]:
        return [variable for tracker in self._trackers for variable in (tracker.total, tracker.count)]

    def _logged_losses(self) -> Any:
        """The total and the count of each."""
        return np.reshape(list(map(float, self._function.values_of(self._tracked()))), (-1, 2))

    def finish(self, parts: list[Part], results: list[Any], rules: Rules) -> Any:
        factor = 1 / (math.fsum(self._counts) or 1) if self._reduction.is_counted else 1
        update, self._total, self._uncounted = self._uncounted or (self._total, factor), None, None
        if not self._has_updated:
            self._function.update(*update)
        return self._with_batch_losses(dict(results[-1]), np.multiply(self._counts, factor))

    def _with_batch_losses(self, logs: dict[str, Any], shares: Any) -> dict[str, Any]:
        added = np.array(self._added)
        shares = shares if shares.any() else np.ones_like(shares) / len(shares)
        losses = np.dot(shares[shares > 0], (added[..., 0] / np.maximum(1, added[..., 1]))[shares > 0])
        rows = sum(map(_rows_in, self._function.local_batches(self._batch)))
        for tracker, loss, (total, count), moved in zip(self._trackers, losses, self._logged, added[0], strict=True):
            if moved[1]:
                self._function.set_values([tracker.total, tracker.count], [total + loss * rows, count + rows])
                logs |= {tracker.name: (total + loss * rows) / (count + rows)} if tracker.name in logs else {}
        return logs


def _rows_in(batch: Batch) -> int:
    return max((shape[0] or 0 for array in arrays_in(batch) if (shape := shape_of(array))), default=0)


def _number(count: Any) -> float:
    if set(shape_of(count) or ()) - {1} or not hasattr(count, "__float__"):
        raise InputError(f"loss_reduction(batch) must give the batch's count as one number, and gave {count!r:.80}.")
    return float(count)
