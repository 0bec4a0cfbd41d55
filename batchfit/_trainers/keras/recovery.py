"""Puts the executor under a Keras model's functions."""

from collections.abc import Callable
from typing import Any

import keras

from batchfit._backends import registry
from batchfit._backends.keras import steps
from batchfit._backends.keras.step_functions import step_function
from batchfit._backends.keras.step_functions.base import Protection, StepFunction
from batchfit._backends.keras.work import TrainStep
from batchfit._backends.keras.workload import KerasWorkload
from batchfit._core.options import Options
from batchfit._core.recovery import Recovery
from batchfit._data.nodes import Batch
from batchfit._recovery.attempt import Policy
from batchfit._recovery.by_length.cutter import cutter_for
from batchfit._recovery.execution import Execution
from batchfit._recovery.executor import Executor
from batchfit._trainers.first_updates import FirstUpdates
from batchfit._trainers.keras.evaluation import EvaluationStep
from batchfit._trainers.keras.predictions import Predictions
from batchfit._trial.oom import drop_tracebacks, is_oom

_KINDS = {"training": "train", "validation": "test", "test": "test", "prediction": "predict"}


class StepRecovery:
    """Puts the executor under the steps of one stage."""

    def __init__(
        self, model: keras.Model, stage: str, options: Options, recoveries: list[Recovery], execution: Execution
    ) -> None:
        self._attributes, self._model, self._kind = vars(model), model, _KINDS[stage]
        limit = options.memory_limit if stage in ("test", "prediction") else None
        policy = Policy.RECOVERS if options.recover and steps.can_recover(model) else Policy.RAISES
        cutter = cutter_for(options, stage, execution.longest)
        self._executor = Executor(
            recoveries, options.split_batch, registry.devices_in_use, stage, execution, limit, True, policy, cutter
        )
        self._function: StepFunction | None = None
        self.steps = 0

    def before_batch(self, may_read_ahead: bool = False) -> None:
        """Stands in for the model's function for one call, so that nothing is left on the model however a run ends."""
        original = self._attributes[name := f"{self._kind}_function"]
        if original is None or original == self._call:
            return
        if self._function is None or original is not self._function.original:  # a callback may have it made anew
            self._function = self._function_for(original)
        self._attributes[name], self._function.may_read_ahead = self._call, may_read_ahead

    def _function_for(self, original: Callable[..., Any]) -> StepFunction:
        return step_function(self._model, self._kind, original)

    def _call(self, *arguments: Any) -> Any:
        assert self._function
        self._attributes[f"{self._kind}_function"] = self._function.original
        return self._function.call(arguments, self._count_and_run)

    def _count_and_run(self, batch: Batch) -> Any:
        assert self._function
        self.steps += 1
        return self._run(self._function, batch, self.steps - 1)

    def _run(self, function: StepFunction, batch: Batch, step: int) -> Any:
        return self._executor.run(batch, step, EvaluationStep(function, batch))


class TrainingRecovery(StepRecovery):
    first_updates: FirstUpdates | None = None

    def __init__(
        self,
        model: keras.Model,
        workload: KerasWorkload,
        options: Options,
        recoveries: list[Recovery],
        execution: Execution,
    ) -> None:
        super().__init__(model, "training", options, recoveries, execution)
        self._known, self._protection, self._way = workload.known, workload.protection, execution.way

    def _function_for(self, original: Callable[..., Any]) -> StepFunction:
        function = super()._function_for(original)
        function.protection = self._protection
        return function

    def _run(self, function: StepFunction, batch: Batch, step: int) -> Any:
        if self.first_updates:
            self.first_updates.check_batch(batch)
        work = TrainStep(function, self._known, batch)
        try:
            return self._executor.run(batch, step, work)
        except Exception as error:
            if not (is_oom(error) and work.may_fit_unprotected()) or self._way.has_parts:
                raise
            drop_tracebacks(error)
            notes = getattr(error, "__notes__", [])
        # No way fits beside the protected state. The step as Keras runs it takes less memory, and is the last chance.
        function.protection = Protection.NONE
        try:
            with work.recomputing(self._way):
                return work.whole()
        except Exception as error:
            for note in notes:
                error.add_note(note)
            raise


class PredictionRecovery(StepRecovery):
    def __init__(self, model: keras.Model, options: Options, recoveries: list[Recovery], execution: Execution) -> None:
        super().__init__(model, "prediction", options, recoveries, execution)
        self._predictions = Predictions(model)

    def _run(self, function: StepFunction, batch: Batch, step: int) -> Any:
        with self._predictions.explaining():
            self._predictions.move_to_host()
            return super()._run(function, batch, step)

    def finish(self) -> None:
        with self._predictions.explaining():
            self._predictions.move_to_host()
            self._predictions.join()
