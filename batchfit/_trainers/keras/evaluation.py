"""A step of `evaluate` or `predict` as the executor's work."""

import contextlib
from collections.abc import Mapping
from typing import Any

import keras

from batchfit._backends.keras import layer_internals
from batchfit._backends.keras.probe import OutputProbe, as_numpy
from batchfit._backends.keras.step_functions.base import StepFunction
from batchfit._data.nodes import Batch
from batchfit._recovery.intact import fresh
from batchfit._recovery.merging import Path, Rules, numbers_in
from batchfit._recovery.parts import Part
from batchfit._recovery.probe import Probe, Seen
from batchfit._recovery.work import Context, Work
from batchfit._trainers.keras import internals

#: The loss, whatever the logs call it.
_LOSS: Path = ("the loss",)


class EvaluationStep(Work):
    def __init__(self, function: StepFunction, batch: Batch) -> None:
        self._function, self._batch = function, batch
        self.loss = None if function.kind == "predict" else _LOSS

    def whole(self) -> Any:
        self._function.before_step()
        return self._function.whole(self._batch)

    def without_trace(self) -> Context:
        return self._function.left_as_it_is()

    def _metrics(self) -> list[Any]:
        return self._function.model.metrics_variables if self.loss else []

    def _alone(self, batch: Batch) -> Any:
        """Logs are running means, which start anew so as to speak of this batch alone."""
        function = self._function
        function.reset_metrics()
        function.before_step()
        logs = function.whole(fresh(batch))
        if self.loss:
            function.uses_metrics = any(keras.ops.any(value != 0) for value in function.values_of(self._metrics()))
        return logs

    def probe(self) -> Probe:
        return OutputProbe(self._function, self._alone, kept=lambda _: 0)

    def adding_up_a_cut(self, batch: Part, seen: Seen) -> Context:
        return self._function.undoing_failed_parts()

    def numbers(self, part: Part) -> Mapping[Path, float]:
        logs = self._alone(part.batch)
        if not self.loss:
            return {}
        numbers = dict(numbers_in(as_numpy(logs)))
        names = sorted((name for name in logs if "loss" in name), key=len)
        return numbers | {_LOSS: numbers.get((names[0],), 1) if names else 1}

    def run(self, part: Part, batch: Part, rules: Rules) -> Any:
        function = self._function
        function.before_step()
        # Keras weighs each loss by its rows, which is right only for a mean over them.
        trackers = layer_internals.loss_trackers(function.model) if self.loss else []
        factors = [(one.total, rules.share((one.name,), part, batch) * batch.rows / part.rows) for one in trackers]
        totals = [total for total, factor in factors if abs(factor - 1) > 1e-9]
        before, logs = function.values_of(totals), function.whole(fresh(part.batch))
        changes = zip(before, function.values_of(totals), (f for _, f in factors if abs(f - 1) > 1e-9), strict=True)
        function.set_values(totals, [then + (now - then) * factor for then, now, factor in changes])
        return logs

    def after_error(self, error: Exception) -> Context:
        self._function.go_back(error)
        return contextlib.nullcontext()

    def finish(self, parts: list[Part], results: list[Any], rules: Rules) -> Any:
        if not (self.loss or parts[0].places):
            return keras.tree.map_structure(internals.joined_predictions, *results)
        return results[-1] if self.loss and self._function.uses_metrics else rules.merged(parts, as_numpy(results))
