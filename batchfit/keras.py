"""The Keras callback."""

from typing import Any

from batchfit._core.errors import needs_extra

with needs_extra("batchfit.keras", "keras", "keras"):
    import keras

from batchfit._backends import registry
from batchfit._core.options import CALLBACK_OPTIONS
from batchfit._core.progress import Progress
from batchfit._core.result import Result
from batchfit._explain.leaks import Watcher
from batchfit._hosts import driver
from batchfit._hosts.keras.host import KerasHost
from batchfit._hosts.keras.internals import Fit

__all__ = ["BatchFit"]


class BatchFit(keras.callbacks.Callback):
    """Makes `fit` train at the largest batch size that fits and that the run can bear, and scales the rate to match.

        model.fit(x, y, batch_size=32, epochs=10, callbacks=[BatchFit()])

    The batch size that `fit` was given is taken as the one that the rate was tuned for.

    Attributes:
        result: What the latest `fit` found.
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
        self._running: tuple[KerasHost, Watcher, int] | None = None
        self._is_sized = False

    def set_model(self, model: Any) -> None:
        registry.refuse_keras_2(model)
        super().set_model(model)

    def set_params(self, params: dict[str, Any]) -> None:
        # The earliest hook: every callback's `on_train_begin` then sees the run as it will be.
        super().set_params(params)
        if fit := Fit.running(self.model):
            self._size(fit)
            self._is_sized = True

    def on_train_begin(self, logs: Any = None) -> None:
        if not self._is_sized:  # the user made the CallbackList, before `fit`
            self._size(Fit.required(self.model))
        self._is_sized = False

    def _size(self, fit: Fit) -> None:
        with Progress(self._options.verbose) as progress:
            host = KerasHost(fit, self._options, self._sample, progress)
            self.result = driver.apply(driver.decide(host.workload, self._options, progress, host.recall()), host)
            progress.say(str(self.result))
        if self.params:  # one dict, shared by all callbacks; the progress bar alone keeps a copy
            self.params["steps"] = fit.batches_per_epoch
            for callback in fit.callbacks:
                if isinstance(callback, keras.callbacks.ProgbarLogger):
                    callback.set_params(self.params)
        watcher = Watcher(registry.devices_in_use, quiet_steps=fit.batches_per_epoch or 0)
        self._running = (host, watcher, fit.model.steps_per_execution)

    # Not `on_train_batch_end`: with that hook Keras waits for the device at every step.
    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self._running:
            host, watcher, steps = self._running
            host.before_batch(starts_epoch=batch == 0)
            watcher.step(steps)

    def on_train_end(self, logs: Any = None) -> None:
        if self._running:
            host, _, _ = self._running
            host.finish()
            self._running = None
