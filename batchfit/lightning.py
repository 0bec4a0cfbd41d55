"""The Lightning callback and Tuner, for `lightning.pytorch` and `pytorch_lightning` alike."""

import dataclasses
import functools
from typing import Any, Literal

from batchfit._core.errors import InputError
from batchfit._core.options import CALLBACK_OPTIONS, TUNER_OPTIONS, Mode, Options, as_count
from batchfit._core.recovery import Recovery
from batchfit._core.result import Result
from batchfit._trainers.lightning import internals, tuning
from batchfit._trainers.lightning.callback import Sizing

__all__ = ["BatchFit", "Tuner"]


class BatchFit(Sizing):
    """Makes `fit` train at the largest batch size that fits and that the run can bear, and scales the rate to match.

        Trainer(callbacks=[BatchFit()]).fit(model, loader)

    The loader's own batch size is taken as the one that the rate was tuned for.

    A batch that runs out of memory all the same is run in parts, in `validate`, `test` and `predict` too.

    Attributes:
        result: What the latest fit found.
        recoveries: The errors that this rank has survived since the latest fit began.
    """

    @CALLBACK_OPTIONS.shown_by
    def __init__(self, *, batch_arg_name: str = "batch_size", sample: Any = None, **options: Any) -> None:
        """Nothing is searched until `fit` starts.

        Args:
            batch_arg_name: The attribute of the module, datamodule or hparams that the loaders are built from.
            sample: A batch of the longest rows, if you know them. It spares the scan of the data.
        """
        super().__init__(CALLBACK_OPTIONS.read(options, BatchFit.__init__), batch_arg_name, sample)


class Tuner:
    """A drop-in for Lightning's `Tuner`. The `fit` that follows, on the same trainer, uses the size and the rate.

    Attributes:
        result: What the latest `scale_batch_size` found.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.result: Result | None = None

    @property
    def recoveries(self) -> list[Recovery]:
        """The errors that this rank has survived since the latest fit began."""
        sizers = (callback for callback in self._trainer.callbacks if isinstance(callback, Sizing))
        return [recovery for sizer in sizers for recovery in sizer.recoveries]

    @TUNER_OPTIONS.shown_by
    def scale_batch_size(
        self,
        model: Any,
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
        dataloaders: Any = None,
        datamodule: Any = None,
        method: Literal["fit", "validate", "test", "predict"] = "fit",
        mode: Mode = Options.mode,
        steps_per_trial: int = Options.steps_per_trial,
        init_val: int = 2,
        max_trials: int | None = None,
        batch_arg_name: str = "batch_size",
        margin: float = Options.margin,
        max_val: int | None = None,
        *,
        sample: Any = None,
        **options: Any,
    ) -> int:
        """Find the largest safe batch size, set `batch_arg_name` to it, and return it.

        Args:
            model: The LightningModule.
            train_dataloaders: As in `trainer.fit`.
            val_dataloaders: As in `trainer.fit`.
            dataloaders: The loaders of the other methods.
            datamodule: In place of loaders.
            method: The trainer's method to size for.
            init_val: With `max_trials`, it sets the same ceiling as in Lightning: `init_val * 2 ** (max_trials - 1)`.
            max_trials: See `init_val`.
            batch_arg_name: The attribute of the module, datamodule or hparams that the loaders are built from.
            max_val: Lightning's name for `max_batch_size`.
            sample: A batch of the longest rows, if you know them. It spares the scan of the data.
        """
        with internals.as_lightning_errors(self._trainer):
            given = {**options, "mode": mode, "steps_per_trial": steps_per_trial, "margin": margin}
            settings = TUNER_OPTIONS.read(given, Tuner.scale_batch_size)
            ceilings = [settings.max_batch_size, max_val and as_count("max_val", max_val)]
            if max_trials is not None:
                doublings = max(0, as_count("max_trials", max_trials, least=0) - 1)
                ceilings.append(as_count("init_val", init_val) * 2**doublings)
            if any(ceilings):
                given["max_batch_size"] = min(filter(None, ceilings))
                settings = TUNER_OPTIONS.read(given, Tuner.scale_batch_size)
            if method not in ("fit", "validate", "test", "predict"):
                raise InputError(f"method={method!r} is not known. Use 'fit', 'validate', 'test' or 'predict'.")
            loaders = (train_dataloaders, val_dataloaders) if method == "fit" else (dataloaders,)
            unused = (dataloaders,) if method == "fit" else (train_dataloaders, val_dataloaders)
            if any(loader is not None for loader in unused):
                raise InputError(
                    "method='fit' takes train_dataloaders and val_dataloaders; the others take dataloaders."
                )
            if any(isinstance(callback, BatchFit) and not callback.gives_way for callback in self._trainer.callbacks):
                raise InputError("The trainer has a BatchFit callback, which searches by itself. Use it or the Tuner.")
            if method != "fit":
                settings = dataclasses.replace(settings, training=False, min_steps_per_epoch=1)
            start = functools.partial(getattr(self._trainer, method), model, *loaders, datamodule=datamodule)
            self.result, size = tuning.tune(self._trainer, model, start, settings, batch_arg_name, sample)
        return size

    def lr_find(self, *args: Any, **kwargs: Any) -> Any:
        """Lightning's own, at the size that was found. A rate that it sets is not scaled again."""
        return internals.part(self._trainer, "tuner").Tuner(self._trainer).lr_find(*args, **kwargs)
