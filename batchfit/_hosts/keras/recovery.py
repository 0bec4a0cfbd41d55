"""Runs Keras's steps in parts when a batch runs out of memory."""

import contextlib
from collections.abc import Mapping
from typing import Any

import keras

from batchfit._backends import registry
from batchfit._backends.keras.internals import batch_norms_of
from batchfit._core.options import Options
from batchfit._core.recovery import Recovery
from batchfit._hosts.keras import internals
from batchfit._hosts.keras.step_functions import StepFunction, step_function
from batchfit._recovery.executor import Executor
from batchfit._recovery.intact import fresh
from batchfit._recovery.merging import Path, Rules, numbers_in
from batchfit._recovery.parts import Part
from batchfit._recovery.shortage import Splitting
from batchfit._recovery.work import CannotRecoverError, Work

#: The loss that is trained on, whatever the logs call it.
_LOSS: Path = ("the loss",)
_KINDS = {"training": "train", "validation": "test", "test": "test", "prediction": "predict"}


class Net:
    """Under the steps of one stage."""

    def __init__(
        self,
        model: Any,
        stage: str,
        options: Options,
        recoveries: list[Recovery],
        splitting: Splitting,
        makes_one_update: bool = True,
    ) -> None:
        self._attributes, self._model, self._kind = vars(model), model, _KINDS[stage]
        self._makes_one_update = makes_one_update
        limit = options.memory_limit if stage in ("test", "prediction") else None
        self._executor = Executor(recoveries, options.split_batch, registry.devices_in_use, stage, splitting, limit)
        self._function: StepFunction | None = None
        self.steps = 0

    def before_batch(self) -> None:
        """Stands in for the model's function for one call, so that nothing is left on the model however a run ends."""
        own = self._attributes[name := f"{self._kind}_function"]
        if own is None or own == self._call:
            return
        if self._function is None or own is not self._function.own:  # a callback may have it made anew
            self._function = step_function(self._model, self._kind, own)
        self._attributes[name] = self._call

    def _call(self, *arguments: Any) -> Any:
        assert self._function
        self._attributes[f"{self._kind}_function"] = self._function.own
        return self._function.call(arguments, self._run)

    def _run(self, batch: Any) -> Any:
        assert self._function
        step, self.steps = self.steps, self.steps + 1
        return self._executor.run(batch, step, _Step(self._function, batch, self._makes_one_update))


class _Step(Work):
    def __init__(self, function: StepFunction, batch: Any, makes_one_update: bool) -> None:
        self._function, self._batch, self.makes_one_update = function, batch, makes_one_update
        self._merges_gradients = makes_one_update and function.kind == "train"
        self.loss = None if function.kind == "predict" else _LOSS
        self._gradients: Any = None
        self._rows_done, self._has_updated = 0, False

    def has_batch_norm(self) -> bool:
        return bool(batch_norms_of(self._function.model))

    def whole(self) -> Any:
        self._function.before_step()
        return self._function.whole(self._batch)

    def without_trace(self) -> contextlib.AbstractContextManager[object]:
        return self._function.left_as_it_is()

    def numbers(self, part: Part) -> Mapping[Path, float]:
        function = self._function
        # Logs are running means, which start anew so as to speak of this part alone.
        function.set_metric_values(list(map(keras.ops.zeros_like, function.metric_values())))
        function.before_step()
        batch = fresh(part.batch)
        logs = function.part(batch, None, 1, False)[0] if self._merges_gradients else function.whole(batch)
        if function.kind == "predict":
            return {}
        function.uses_metrics = any(keras.ops.any(value != 0) for value in function.metric_values())
        numbers = dict(numbers_in(keras.tree.map_structure(keras.ops.convert_to_numpy, logs)))
        names = sorted((name for name in logs if "loss" in name), key=len)
        return numbers | {_LOSS: numbers.get((names[0],), 1) if names else 1}

    def run(self, part: Part, batch: Part, rules: Rules) -> Any:
        function = self._function
        function.before_step()
        # Keras weighs each loss by its rows, which is right only for a mean over them.
        totals = internals.places_of_loss_totals(function.model) if self.loss else {}
        factors = {place: rules.share((name,), part, batch) * batch.rows / part.rows for name, place in totals.items()}
        factors = {place: factor for place, factor in factors.items() if abs(factor - 1) > 1e-9}
        before = function.metric_values() if factors else []
        if self._merges_gradients:
            is_last = self._rows_done + part.rows == batch.rows and not self._has_updated
            share = rules.share(_LOSS, part, batch)
            logs, self._gradients = function.part(fresh(part.batch), self._gradients, share, is_last)
        else:
            logs = function.whole(fresh(part.batch))
        self._rows_done += part.rows
        if factors:
            values = function.metric_values()
            for place, factor in factors.items():
                values[place] = before[place] + (values[place] - before[place]) * factor
            function.set_metric_values(values)
        return logs

    def after_error(self, error: Exception) -> contextlib.AbstractContextManager[object]:
        if reason := self._function.why_stuck(error):
            raise CannotRecoverError(reason)
        self._has_updated = self._has_updated or self._function.has_updated()
        self._function.go_back()
        return contextlib.nullcontext()

    def finish(self, parts: list[Part], results: list[Any], rules: Rules) -> Any:
        if self._function.kind == "predict":
            return keras.tree.map_structure(internals.joined_predictions, *results)
        if self._function.uses_metrics:
            return results[-1]
        return rules.merged(parts, keras.tree.map_structure(keras.ops.convert_to_numpy, results))
