"""The Lightning callback and Tuner, for `lightning.pytorch` and `pytorch_lightning` alike."""

from __future__ import annotations

import dataclasses
from typing import Any, Literal, Unpack

from batchfit._core.errors import InputError
from batchfit._core.options import CALLBACK_DEFAULTS, RunOptions, TunerOptions, as_count, read_options, shows_options
from batchfit._core.progress import Progress
from batchfit._core.result import Result
from batchfit._hosts.lightning import internals, standalone
from batchfit._hosts.lightning.callback import FromTuner, Sizing
from batchfit._hosts.lightning.fitting import Plan
from batchfit._hosts.lightning.workload import LightningWorkload

__all__ = ["BatchFit", "Tuner"]


class BatchFit(Sizing):
    """Makes `fit` train at the largest batch size that fits and that the run can bear, and scales the rate to match.

        Trainer(callbacks=[BatchFit()]).fit(model, loader)

    The loader's own batch size is taken as the one that the rate was tuned for. `result` holds the answer.

    Args:
        batch_arg_name: The attribute of the module, datamodule or hparams that the loaders are built from.
        sample: A batch of the longest rows, if you know them. It spares the look through the data.
    """

    @shows_options(RunOptions, **CALLBACK_DEFAULTS)
    def __init__(
        self, *, batch_arg_name: str = "batch_size", sample: Any = None, **options: Unpack[RunOptions]
    ) -> None:
        super().__init__(read_options(options, BatchFit.__init__, "BatchFit"), batch_arg_name, sample)


class Tuner:
    """A drop-in for Lightning's `Tuner`. The `fit` that follows, on the same trainer, uses the size and the rate."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        #: What the latest `scale_batch_size` found.
        self.result: Result | None = None

    @shows_options(TunerOptions)
    def scale_batch_size(
        self,
        model: Any,
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
        dataloaders: Any = None,
        datamodule: Any = None,
        method: Literal["fit", "validate", "test", "predict"] = "fit",
        mode: Literal["auto", "binsearch", "power"] = "auto",
        steps_per_trial: int = 2,
        init_val: int = 2,
        max_trials: int | None = None,
        batch_arg_name: str = "batch_size",
        margin: float = 0.1,
        max_val: int | None = None,
        *,
        sample: Any = None,
        **options: Unpack[TunerOptions],
    ) -> int:
        """Find the largest safe batch size, set `batch_arg_name` to it, and return it.

        `max_val` is `max_batch_size`. `init_val` and `max_trials` set the same ceiling as in Lightning,
        `init_val * 2 ** (max_trials - 1)`. For the other options see docs/options.md.
        """
        trainer = self._trainer
        given = {**options, "mode": mode, "steps_per_trial": steps_per_trial, "margin": margin}
        settings = read_options(given, Tuner.scale_batch_size, "scale_batch_size()")
        ceilings = [settings.max_batch_size, max_val and as_count("max_val", max_val)]
        ceilings += [as_count("init_val", init_val) << as_count("max_trials", max_trials) - 1] if max_trials else []
        if any(ceilings):
            given["max_batch_size"] = min(filter(None, ceilings))
            settings = read_options(given, Tuner.scale_batch_size, "scale_batch_size()")
        if method not in ("fit", "validate", "test", "predict"):
            raise InputError(f"method={method!r} is not known. Use 'fit', 'validate', 'test' or 'predict'.")
        loaders = (train_dataloaders, val_dataloaders) if method == "fit" else (dataloaders,)
        if any(
            each is not None for each in ((dataloaders,) if method == "fit" else (train_dataloaders, val_dataloaders))
        ):
            raise InputError("method='fit' takes train_dataloaders and val_dataloaders; the others take dataloaders.")
        if any(isinstance(each, BatchFit) and not each.gives_way for each in trainer.callbacks):
            raise InputError("The trainer has a BatchFit callback, which searches by itself. Use it or the Tuner.")
        if method != "fit":
            settings = dataclasses.replace(settings, training=False, min_steps_per_epoch=1)

        def start() -> object:
            return getattr(trainer, method)(model, *loaders, datamodule=datamodule)

        def search() -> Plan:
            return Plan(
                trainer,
                LightningWorkload(trainer, settings, progress, sample, batch_arg_name),
                settings,
                progress,
            )

        with Progress(settings.verbose and trainer.is_global_zero) as progress:
            plan = standalone.run_started(trainer, start, search)
            scaled = ["the next fit of this same trainer scales the rate"] * (plan.result.lr_factor != 1)
            progress.say(str(plan.result.with_notes(*scaled)))
        plan.set_attribute()
        if method == "fit":
            others = [each for each in trainer.callbacks if not isinstance(each, Sizing)]
            trainer.callbacks = [FromTuner(settings, plan, model), *others]
        self.result = plan.result
        return plan.result.batch_size

    def lr_find(self, *args: Any, **kwargs: Any) -> Any:
        """Lightning's own, at the size that was found. A rate that it sets is not scaled again."""
        return internals.part(self._trainer, "tuner").Tuner(self._trainer).lr_find(*args, **kwargs)
