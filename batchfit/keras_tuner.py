"""Gives each KerasTuner trial its own batch size and learning rate."""

import weakref
from typing import Any

from batchfit._core.errors import InputError, needs_extra
from batchfit._core.report import NothingFitsError

with needs_extra("batchfit.keras_tuner", "keras-tuner", "keras-tuner"):
    import keras_tuner

from batchfit._backends.keras import internals, rates
from batchfit._core.options import CALLBACK_OPTIONS
from batchfit._core.recovery import Recovery
from batchfit._core.result import Result
from batchfit._trainers.keras import tuning
from batchfit._trial.oom import is_oom
from batchfit.keras import BatchFit

__all__ = ["BatchFitHyperModel"]


class BatchFitHyperModel(keras_tuner.HyperModel):
    """Wraps a build function or a `HyperModel`, and adds `BatchFit` to the callbacks of its `fit`.

    Each trial's metrics get `batch_size` and the scaled `learning_rate`. A model that fits at no size fails its
    trial, and the search goes on.

    Attributes:
        result: What the latest `fit` found.
        recoveries: The errors that it survived.
    """

    @CALLBACK_OPTIONS.shown_by
    def __init__(self, hypermodel: Any, *, sample: Any = None, **options: Any) -> None:
        """The options are those of `batchfit.keras.BatchFit`.

        Args:
            hypermodel: A function `build(hp)`, or a `keras_tuner.HyperModel`.
            sample: A batch of the longest rows, if you know them. It spares the scan of the data.
        """
        CALLBACK_OPTIONS.read(options, BatchFitHyperModel.__init__)
        if not isinstance(hypermodel, keras_tuner.HyperModel):
            if not callable(hypermodel) or isinstance(hypermodel, type):
                raise InputError(
                    f"hypermodel={hypermodel!r} cannot build a model. Pass build(hp), or a HyperModel object."
                )
            hypermodel = tuning.FromFunction(hypermodel)
        super().__init__(name=hypermodel.name, tunable=hypermodel.tunable)
        self.hypermodel, self._sample, self._options = hypermodel, sample, options
        self.result: Result | None = None
        self.recoveries: list[Recovery] = []
        self._built_rates: weakref.WeakKeyDictionary[Any, list[float | None]] = weakref.WeakKeyDictionary()

    def declare_hyperparameters(self, hp: Any) -> None:
        self.hypermodel.declare_hyperparameters(hp)

    def build(self, hp: Any) -> Any:
        try:
            model = self.hypermodel.build(hp)
        except Exception as error:
            if is_oom(error) and (oracle := tuning.running_oracle()):
                raise tuning.lost_trial(oracle, error) from None
            raise
        self._built_rates[model] = [
            rates.facts(optimizer).rate if rates.is_number(optimizer) else None
            for optimizer in internals.optimizers_of(model)
        ]
        return model

    def fit(self, hp: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        callbacks, self.result = list(kwargs.pop("callbacks", None) or ()), None
        if oracle := tuning.running_oracle():
            tuning.forgive_lost_trials(oracle)
        # Hyperband loads an earlier round's weights, and with them a rate that is scaled already.
        for optimizer, rate in zip(internals.optimizers_of(model), self._built_rates.pop(model, ()), strict=False):
            if rate is not None and "tuner/trial_id" in hp.values:
                optimizer.learning_rate = rate
                internals.step_counter(optimizer).assign(0)
        sizer = BatchFit(sample=self._sample, **self._options)
        try:
            outcome = self.hypermodel.fit(hp, model, *args, callbacks=[sizer, *callbacks], **kwargs)
        except NothingFitsError as error:
            if oracle:
                raise tuning.lost_trial(oracle, error) from None
            raise
        finally:
            self.recoveries = sizer.recoveries
            if oracle:
                tuning.let_go(callbacks, model)
        if sizer.params is None:
            raise keras_tuner.errors.FatalValueError(
                f"{type(self.hypermodel).__name__}.fit did not pass its `callbacks` argument on to model.fit, "
                "so batchfit could not size the trial. Pass **kwargs on."
            )
        self.result = sizer.result
        return tuning.with_sizes(outcome, sizer.result, oracle) if sizer.result else outcome
