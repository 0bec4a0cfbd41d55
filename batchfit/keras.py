"""The Keras callback."""

from __future__ import annotations

from typing import Any, Unpack

from batchfit._core.errors import needs_extra

with needs_extra("batchfit.keras", "keras", "keras"):
    import keras

from batchfit._backends import registry
from batchfit._backends.keras.internals import Fit
from batchfit._core.options import CALLBACK_DEFAULTS, RunOptions, read_options, shows_options
from batchfit._core.progress import Progress
from batchfit._core.result import Result
from batchfit._explain.leaks import Watcher
from batchfit._hosts.keras.fitting import Resizing
from batchfit._hosts.keras.live_rate import LiveRate

__all__ = ["BatchFit"]


class BatchFit(keras.callbacks.Callback):
    """Makes `fit` train at the largest batch size that fits and that the run can bear, and scales the rate to match.

        model.fit(x, y, batch_size=32, epochs=10, callbacks=[BatchFit()])

    The batch size that `fit` was given is taken as the one that the rate was tuned for.

    Args:
        sample: A batch of the longest rows, if you know them. It spares the look through the data.
        **options: See docs/options.md.

    Attributes:
        result: What the latest `fit` found.
    """

    @shows_options(RunOptions, **CALLBACK_DEFAULTS)
    def __init__(self, *, sample: Any = None, **options: Unpack[RunOptions]) -> None:
        super().__init__()
        self._options = read_options(options, BatchFit.__init__, "BatchFit")
        self._sample = sample
        self.result: Result | None = None
        self._running: tuple[Resizing, LiveRate, Watcher, int] | None = None
        self._is_sized = False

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
            resizing = Resizing(fit, self._options, self._sample, progress)
            live_rate = resizing.apply()
            self.result = resizing.result
            progress.say(str(self.result))
        if self.params:  # one dict, shared by all callbacks; the progress bar alone keeps a copy
            self.params["steps"] = fit.batches_per_epoch
            for callback in fit.callbacks:
                if isinstance(callback, keras.callbacks.ProgbarLogger):
                    callback.set_params(self.params)
        watcher = Watcher(registry.devices_in_use, quiet_steps=fit.batches_per_epoch or 0)
        self._running = (resizing, live_rate, watcher, fit.model.steps_per_execution)

    # Not `on_train_batch_end`: with that hook Keras waits for the device at every step.
    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self._running:
            resizing, live_rate, watcher, steps = self._running
            if live_rate.is_active:
                live_rate.before_batch(starts_epoch=batch == 0)
                if not live_rate.is_active:
                    resizing.record_rate(live_rate)  # for the checkpoints that are saved from here on
            elif batch == 0:
                live_rate.before_batch(starts_epoch=True)
            watcher.step(steps)

    def on_train_end(self, logs: Any = None) -> None:
        if self._running:
            resizing, live_rate, _, _ = self._running
            live_rate.finish()
            resizing.finish(live_rate)
            self._running = None
