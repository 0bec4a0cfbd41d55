# Written by `make stubs`, from the module beside it and _core/options.py.
from collections.abc import Callable, Iterable
from typing import Any, Literal

from batchfit._core.options import LossReduction, Mode, Objective, Scaling
from batchfit._trainers.transformers.finder import Finder

def attach(
    trainer: Any,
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
    effective_batch_size: int | Literal["keep"] | None = "keep",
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
) -> Finder:
    """Make `trainer.train()` fit, at the largest per-device batch size, with accumulation making up the rest.

        finder = attach(trainer)
        trainer.train()

    By default the effective batch, the rate and the schedule stay yours. Give an `objective` or another
    `effective_batch_size`, and the rate and the schedule follow. A batch that runs out of memory all the same is run in
    parts, in `evaluate` and `predict` too. Nothing is searched until `train` is called.

    Args:
        trainer: A `transformers.Trainer`, or a subclass such as `Seq2SeqTrainer` or TRL's `SFTTrainer`.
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
