"""What `BatchFitHyperModel` has to know of KerasTuner's ways."""

import sys
import traceback
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import keras
import keras_tuner

from batchfit._core.result import Result


class FromFunction(keras_tuner.HyperModel):
    def __init__(self, build: Callable[[Any], Any]) -> None:
        super().__init__()
        self.build = build


def running_oracle() -> Any:
    """The oracle of the tuner that is searching; None when the hypermodel is used by hand."""
    owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(sys._getframe()))
    return next((owner.oracle for owner in owners if isinstance(owner, keras_tuner.Tuner)), None)


_LOST = "This trial's model fits at no batch size"
_user_patience: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


def forgive_lost_trials(oracle: Any) -> None:
    """Three failed trials in a row end a search. Those that were only too large should not count."""
    lost = sum(_LOST in (trial.message or "") for trial in getattr(oracle, "trials", {}).values())
    if lost or oracle in _user_patience:
        user_patience = _user_patience.setdefault(oracle, oracle.max_consecutive_failed_trials)
        oracle.max_consecutive_failed_trials = user_patience + lost + 1


def lost_trial(oracle: Any, cause: BaseException) -> Exception:
    _user_patience.setdefault(oracle, oracle.max_consecutive_failed_trials)
    forgive_lost_trials(oracle)
    return keras_tuner.errors.FailedTrialError(f"{_LOST}. {cause}")


def with_sizes(outcome: Any, result: Result, oracle: Any) -> Any:
    """What the inner `fit` returned, with the size and the rate as two more metrics."""
    sizes = {"batch_size": result.global_batch_size, "learning_rate": result.learning_rate}
    if isinstance(outcome, list):
        return [with_sizes(execution, result, oracle) for execution in outcome]
    if isinstance(outcome, keras.callbacks.History):
        outcome.history.update({name: [value] * len(outcome.epoch) for name, value in sizes.items()})
    elif isinstance(outcome, dict):
        return outcome | sizes
    elif outcome is not None and oracle:
        return {oracle.objective.name: float(outcome), **sizes}
    return outcome


def let_go(callbacks: Sequence[Any], model: keras.Model) -> None:
    """The tuner keeps each execution's History, and its checkpoint callback, and both would keep the model."""
    for callback in (*callbacks, getattr(model, "history", None)):
        if isinstance(callback, keras.callbacks.Callback):
            callback.set_model(None)
