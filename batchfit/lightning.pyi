# Written by `make stubs`, from the module beside it and _core/options.py.
from collections.abc import Callable, Iterable
from typing import Any, Literal

from batchfit._core.options import (
    LossReduction,
    Mode,
    Objective,
    Scaling,
)
from batchfit._core.recovery import Recovery
from batchfit._core.result import Result
from batchfit._trainers.lightning.callback import Sizing

class BatchFit(Sizing):
    """Makes `fit` train at the largest batch size that fits and that the run can bear, and scales the rate to match.

        Trainer(callbacks=[BatchFit()]).fit(model, loader)

    The loader's own batch size is taken as the one that the rate was tuned for.

    A batch that runs out of memory all the same is run in parts, in `validate`, `test` and `predict` too.

    Attributes:
        result: What the latest fit found.
        recoveries: The errors that this rank has survived since the latest fit began.
    """
    def __init__(
        self,
        *,
        batch_arg_name: str = "batch_size",
        sample: Any = None,
        mode: Mode = "auto",
        min_batch_size: int = 1,
        max_batch_size: int | None = None,
        memory_limit: int | float | str | None = None,
        margin: float = 0.1,
        tolerance: float = 0.02,
        multiple_of: int = 1,
        steps_per_trial: int = 2,
        objective: Objective = "auto",
        min_steps_per_epoch: int | None = None,
        effective_batch_size: int | Literal["keep"] | None = None,
        val_batch_size: int | Literal["auto", "keep"] = "auto",
        base_batch_size: int | None = None,
        lr_scaling: Scaling = "auto",
        max_lr_factor: float | None = 16.0,
        warmup_steps: int | Literal["auto"] = "auto",
        recover: bool = True,
        loss_reduction: LossReduction = "auto",
        by_length: bool = True,
        split_batch: Callable[[Any, int], Iterable[Any]] | None = None,
        remember: bool = True,
        state: Any = (),
        verbose: bool = True,
    ) -> None:
        """Nothing is searched until `fit` starts.

        Args:
            batch_arg_name: The attribute of the module, datamodule or hparams that the loaders are built from.
            sample: A batch of the longest rows, if you know them. It spares the scan of the data.
            mode: "auto" goes by measured memory, "binsearch" doubles and bisects, "power" doubles.
            min_batch_size: No trial and no answer is smaller.
            max_batch_size: No trial and no answer is larger. Under "keep", the most rows that go through the model at
                once.
            memory_limit: What training may use: bytes, "24GiB", "16 gb" or "80%".
            margin: The share that is taken off the largest size that fits in memory.
            tolerance: How closely the largest size is found, as a share; 0 finds it exactly.
            multiple_of: Round the answer down to a multiple of this.
            steps_per_trial: The fewest steps that are run at the answer.
            objective: "memory" takes the largest size that fits, "quality" the largest that costs no accuracy, and
                "throughput" the smallest within 5% of the best speed. "auto" is "quality".
            min_steps_per_epoch: Never grow so far that an epoch has fewer updates (a callback's None: 16).
            effective_batch_size: Reach exactly this many samples per update, in parts if need be. "keep": as many as
                your run has.
            val_batch_size: "auto" is the training size, or less if need be. "keep" or a number is that size, checked.
            base_batch_size: The effective batch that the rate was tuned for, if not your run's.
            lr_scaling: "auto" (by optimizer), "linear", "sqrt", None, or a function of the ratio.
            max_lr_factor: A ceiling on the rate's factor, or None.
            warmup_steps: Updates from the old rate to the new. "auto" is 5% of the run, unless your schedule warms up.
            recover: Run a batch that runs out of memory in another way. False raises the error.
            loss_reduction: "auto" uses parts only where they are seen to give the whole batch's gradient. "mean", "sum"
                or a function that gives a batch's count is your word that the loss adds up so, and parts are then used
                with no check.
            by_length: Run padded rows of uneven length in sorted, trimmed parts, where that is faster and seen to give
                the same update. False runs a batch that fits whole.
            split_batch: split_batch(batch, rows) returns parts of at most that many rows, where batchfit cannot split a
                batch.
            remember: Store the answer, so that the same job later needs one trial. See BATCHFIT_CACHE.
            state: Objects that a step changes, and that the model does not hold, to be put back.
            verbose: Show progress and a short summary.
        """

class Tuner:
    """A drop-in for Lightning's `Tuner`. The `fit` that follows, on the same trainer, uses the size and the rate.

    Attributes:
        result: What the latest `scale_batch_size` found.
    """

    result: Result | None
    def __init__(self, trainer: Any) -> None: ...
    def recoveries(self) -> list[Recovery]:
        """The errors that this rank has survived since the latest fit began."""
    def scale_batch_size(
        self,
        model: Any,
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
        dataloaders: Any = None,
        datamodule: Any = None,
        method: Literal["fit", "validate", "test", "predict"] = "fit",
        mode: Mode = "auto",
        steps_per_trial: int = 2,
        init_val: int = 2,
        max_trials: int | None = None,
        batch_arg_name: str = "batch_size",
        margin: float = 0.1,
        max_val: int | None = None,
        *,
        sample: Any = None,
        min_batch_size: int = 1,
        max_batch_size: int | None = None,
        memory_limit: int | float | str | None = None,
        tolerance: float = 0.02,
        multiple_of: int = 1,
        objective: Objective = "memory",
        min_steps_per_epoch: int = 16,
        effective_batch_size: int | Literal["keep"] | None = None,
        val_batch_size: int | Literal["auto", "keep"] = "auto",
        base_batch_size: int | None = None,
        lr_scaling: Scaling = "auto",
        max_lr_factor: float | None = 16.0,
        warmup_steps: int | Literal["auto"] = "auto",
        recover: bool = True,
        loss_reduction: LossReduction = "auto",
        by_length: bool = True,
        split_batch: Callable[[Any, int], Iterable[Any]] | None = None,
        remember: bool = True,
        state: Any = (),
        verbose: bool = True,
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
            mode: "auto" goes by measured memory, "binsearch" doubles and bisects, "power" doubles.
            min_batch_size: No trial and no answer is smaller.
            max_batch_size: No trial and no answer is larger. Under "keep", the most rows that go through the model at
                once.
            memory_limit: What training may use: bytes, "24GiB", "16 gb" or "80%".
            margin: The share that is taken off the largest size that fits in memory.
            tolerance: How closely the largest size is found, as a share; 0 finds it exactly.
            multiple_of: Round the answer down to a multiple of this.
            steps_per_trial: The fewest steps that are run at the answer.
            objective: "memory" takes the largest size that fits, "quality" the largest that costs no accuracy, and
                "throughput" the smallest within 5% of the best speed. "auto" is "quality".
            min_steps_per_epoch: Never grow so far that an epoch has fewer updates (a callback's None: 16).
            effective_batch_size: Reach exactly this many samples per update, in parts if need be. "keep": as many as
                your run has.
            val_batch_size: "auto" is the training size, or less if need be. "keep" or a number is that size, checked.
            base_batch_size: The effective batch that the rate was tuned for, if not your run's.
            lr_scaling: "auto" (by optimizer), "linear", "sqrt", None, or a function of the ratio.
            max_lr_factor: A ceiling on the rate's factor, or None.
            warmup_steps: Updates from the old rate to the new. "auto" is 5% of the run, unless your schedule warms up.
            recover: Run a batch that runs out of memory in another way. False raises the error.
            loss_reduction: "auto" uses parts only where they are seen to give the whole batch's gradient. "mean", "sum"
                or a function that gives a batch's count is your word that the loss adds up so, and parts are then used
                with no check.
            by_length: Run padded rows of uneven length in sorted, trimmed parts, where that is faster and seen to give
                the same update. False runs a batch that fits whole.
            split_batch: split_batch(batch, rows) returns parts of at most that many rows, where batchfit cannot split a
                batch.
            remember: Store the answer, so that the same job later needs one trial. See BATCHFIT_CACHE.
            state: Objects that a step changes, and that the model does not hold, to be put back.
            verbose: Show progress and a short summary.
        """
    def lr_find(self, *args: Any, **kwargs: Any) -> Any:
        """Lightning's own, at the size that was found. A rate that it sets is not scaled again."""
