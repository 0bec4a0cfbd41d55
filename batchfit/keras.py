"""The Keras callback."""

import math
from typing import Any

from batchfit._core.errors import needs_extra

with needs_extra("batchfit.keras", "keras", "keras"):
    import keras

from batchfit._backends import private_names, registry
from batchfit._backends.keras import steps
from batchfit._core.options import CALLBACK_OPTIONS
from batchfit._core.progress import Progress
from batchfit._core.recovery import Recovery
from batchfit._core.result import Result
from batchfit._explain.leaks import Watcher
from batchfit._recovery.execution import Execution
from batchfit._recovery.way import Way
from batchfit._trainers import driver
from batchfit._trainers.first_updates import FirstUpdates
from batchfit._trainers.keras.adapter import KerasAdapter, earlier_plan
from batchfit._trainers.keras.internals import Fit
from batchfit._trainers.keras.recovery import PredictionRecovery, StepRecovery, TrainingRecovery

__all__ = ["BatchFit"]


class BatchFit(keras.callbacks.Callback):
    """Makes `fit` train at the largest batch size that fits and that the run can bear, and scales the rate to match.

        model.fit(x, y, batch_size=32, epochs=10, callbacks=[BatchFit()])

    The batch size that `fit` was given is taken as the one that the rate was tuned for.

    A batch that does not fit is run in parts, or with layers recomputed, and makes the same update. `evaluate` and
    `predict` are run in parts too.

    Attributes:
        result: What the latest `fit` found. None if its search failed, and the run went on as it was written.
        recoveries: The errors that were survived since the latest `fit` began.
    """

    @CALLBACK_OPTIONS.shown_by
    def __init__(self, *, sample: Any = None, **options: Any) -> None:
        """Nothing is searched until `fit` starts.

        Args:
            sample: A batch of the longest rows, if you know them. It spares the scan of the data.
        """
        super().__init__()
        self._options = CALLBACK_OPTIONS.read(options, BatchFit.__init__)
        self._sample = sample
        self.result: Result | None = None
        self.recoveries: list[Recovery] = []
        self._recovery_by_stage: dict[str, StepRecovery] = {}
        self._running: tuple[KerasAdapter, Watcher, int] | None = None
        self._is_sized, self._test_stage = False, "test"

    def set_model(self, model: keras.Model) -> None:
        registry.refuse_keras_2(model)
        super().set_model(model)

    def set_params(self, params: dict[str, Any]) -> None:
        # The earliest hook: every callback's `on_train_begin` then sees the run as it will be.
        super().set_params(params)
        if arguments := Fit.running(self.model):
            self._size(arguments)
            self._is_sized = True

    def on_train_begin(self, logs: Any = None) -> None:
        if not self._is_sized:  # the user made the CallbackList, before `fit`
            self._size(Fit.running(self.model) or {})
        self._is_sized = False

    def _size(self, arguments: dict[str, Any]) -> None:
        self.result, self.recoveries, self._recovery_by_stage, self._running, adapter = None, [], {}, None, None
        with Progress(self._options.verbose) as progress:
            try:
                adapter = KerasAdapter(fit := Fit(self.model, arguments), self._options, self._sample, progress)
                decision = driver.decide(adapter.workload, self._options, progress, adapter.recall())
            except Exception as error:
                has_lost_rows = adapter is None and progress.streams_drawn_from
                if has_lost_rows or not driver.may_go_on_after(error, earlier_plan(self.model, arguments)):
                    raise
                if adapter:
                    adapter.put_drawn_rows_back()
                return
            decision, self.result = driver.apply(decision, adapter)
            progress.say(str(self.result))
        execution = decision.limits.execution
        if execution.way != Way() or (self._options.recover and steps.can_recover(fit.model)):
            recovery = TrainingRecovery(fit.model, adapter.workload, self._options, self.recoveries, execution)
            self._recovery_by_stage["training"], recovery.first_updates = (
                recovery,
                FirstUpdates(decision, decision.run.devices),
            )
        self._start_recovery("validation", execution)
        self._has_batch_hooks = fit.has_batch_hooks(but_for=self)
        if self.params:  # one dict, shared by all callbacks; the progress bar alone keeps a copy
            self.params.update(driver.hyperparameters(self.result), steps=fit.batches_per_epoch)
            for callback in fit.callbacks:
                if isinstance(callback, keras.callbacks.ProgbarLogger):
                    callback.set_params(self.params)
        watcher = Watcher(registry.devices_in_use, quiet_steps=fit.batches_per_epoch or 0)
        self._running = (adapter, watcher, fit.model.steps_per_execution)

    def _can_evaluate_in_parts(self) -> bool:
        return self._options.recover and not private_names.missing("keras") and steps.can_evaluate_in_parts(self._model)

    def _start_recovery(self, stage: str, execution: Execution) -> None:
        if self._can_evaluate_in_parts():
            self._recovery_by_stage[stage] = StepRecovery(self._model, stage, self._options, self.recoveries, execution)

    def _before_batch(self, stage: str) -> None:
        if recovery := self._recovery_by_stage.get(stage):
            recovery.before_batch()

    # Not `on_train_batch_end`: with that hook Keras waits for the device at every step.
    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self._running:
            adapter, watcher, steps_in_a_call = self._running
            adapter.before_batch(starts_epoch=batch == 0)
            watcher.step(steps_in_a_call)
            # Nobody can tell that a batch was drawn early, unless it is the next epoch's, or a callback is in between.
            is_last = batch + steps_in_a_call >= ((self.params or {}).get("steps") or math.inf)
            if recovery := self._recovery_by_stage.get("training"):
                recovery.before_batch(may_read_ahead=not (is_last or self._has_batch_hooks))

    def on_test_begin(self, logs: Any = None) -> None:
        if self._running and Fit.encloses_call(self._model):
            self._test_stage = "validation"
            if recovery := self._recovery_by_stage.get("validation"):
                recovery.steps = 0
        else:
            self._test_stage = "test"
            self._start_recovery("test", Execution.after(self.result))

    def on_test_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._before_batch(self._test_stage)

    def on_test_end(self, logs: Any = None) -> None:
        self._recovery_by_stage.pop("test", None)

    def on_predict_begin(self, logs: Any = None) -> None:
        if self._can_evaluate_in_parts():
            self._recovery_by_stage["prediction"] = PredictionRecovery(
                self._model, self._options, self.recoveries, Execution.after(self.result)
            )

    def on_predict_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._before_batch("prediction")

    def on_predict_end(self, logs: Any = None) -> None:
        if isinstance(recovery := self._recovery_by_stage.pop("prediction", None), PredictionRecovery):
            recovery.finish()

    def on_train_end(self, logs: Any = None) -> None:
        if self._running:
            adapter, _, _ = self._running
            adapter.finish()
            self._running, self._recovery_by_stage = None, {}
