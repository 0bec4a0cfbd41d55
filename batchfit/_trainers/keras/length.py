"""How much training a `fit` promises."""

import inspect

import keras

from batchfit._backends.keras import internals
from batchfit._plan.run import Length
from batchfit._trainers.keras.internals import Fit


def length_of(fit: Fit) -> Length:
    given = fit.arguments
    if inspect.isgenerator(given["x"]) and not given["steps_per_epoch"]:
        return Length(1, "a generator does not start over")
    # An optimizer with steps behind it goes on with a run, which should get the size that it had.
    resumes = int(internals.step_counter(internals.optimizers_of(fit.model)[0]).numpy()) > 0
    first_epoch = 0 if resumes else given["initial_epoch"]
    length = Length(max(1, given["epochs"] - first_epoch))
    for callback in fit.callbacks:
        patience = getattr(callback, "patience", None)
        if isinstance(patience, int) and not isinstance(callback, keras.callbacks.ReduceLROnPlateau):
            unwatched_epochs = max(0, getattr(callback, "start_from_epoch", 0) - first_epoch)
            length = length.or_stopped_after(unwatched_epochs + patience + 1)
    return length
