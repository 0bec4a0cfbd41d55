# Written by `make stubs`, from the module beside it and _core/options.py.
from collections.abc import Callable, Iterable
from typing import Any, Literal

import keras_tuner

from batchfit._core.options import LossReduction, Mode, Objective, Scaling
from batchfit._core.recovery import Recovery
from batchfit._core.result import Result

class BatchFitHyperModel(keras_tuner.HyperModel):
    """Wraps a build function or a `HyperModel`, and adds `BatchFit` to the callbacks of its `fit`.

    Each trial's metrics get `batch_size` and the scaled `learning_rate`. A model that fits at no size fails its
    trial, and the search goes on.

    Attributes:
        result: What the latest `fit` found.
        recoveries: The errors that it survived.
    """

    result: Result | None
    recoveries: list[Recovery]
    def __init__(
        self,
        hypermodel: Any,
        *,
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
        """The options are those of `batchfit.keras.BatchFit`.

        Args:
            hypermodel: A function `build(hp)`, or a `keras_tuner.HyperModel`.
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
