# Written by `make stubs`, from the module beside it and _core/options.py.
from collections.abc import Callable
from typing import Any, Literal

from batchfit._core.options import Mode, Objective, Scaling
from batchfit._core.report import Report
from batchfit._core.result import Result

def find_max_batch(
    target: Any,
    data: Any = None,
    *,
    sample: Any = None,
    val_data: Any = None,
    optimizer: Any = None,
    loss_fn: Callable[..., Any] | None = None,
    compute_loss: Callable[..., Any] | None = None,
    autocast: Any = None,
    state: Any = None,
    trainer: Any = None,
    mode: Mode = "auto",
    min_batch_size: int = 1,
    max_batch_size: int | None = None,
    memory_limit: int | float | str | None = None,
    margin: float = 0.1,
    tolerance: float = 0.02,
    multiple_of: int = 1,
    steps_per_trial: int = 2,
    training: bool = True,
    objective: Objective = "memory",
    min_steps_per_epoch: int = 1,
    effective_batch_size: int | Literal["keep"] | None = None,
    val_batch_size: int | Literal["auto", "keep"] = "auto",
    base_batch_size: int | None = None,
    lr_scaling: Scaling = "auto",
    max_lr_factor: float | None = 16.0,
    remember: bool = True,
    verbose: bool = True,
) -> Result:
    """Find the largest safe batch size by running real train steps, and the learning rate to go with it.

    The call changes nothing. `rebatch()` and `scale_learning_rate()` apply its advice. If not even
    `min_batch_size` fits, it raises `NothingFitsError`, whose `report` says why.

    Args:
        target: A function `step(batch_size)`, a `torch.nn.Module`, a compiled `keras.Model`, a
            `LightningModule` or a `transformers.Trainer`.
        data: The training set, in any form that its framework trains on. Its length caps the batch.
        sample: One batch, repeated to any size. Beside `data`, it is taken as the worst case.
        val_data: Validation data, which gets its own trials and size.
        optimizer: The optimizer that a torch module or a step function trains with.
        loss_fn: `loss_fn(output, target)`, for a torch module.
        compute_loss: `compute_loss(model, batch)`, for any other layout.
        autocast: `torch.bfloat16` or `torch.float16`, if training uses it.
        state: What a step changes, to be put back. For a step function: `[model, optimizer, scaler, ...]`.
        trainer: The trainer that a `LightningModule` will run under.
        mode: "auto" goes by measured memory, "binsearch" doubles and bisects, "power" doubles.
        min_batch_size: No trial and no answer is smaller.
        max_batch_size: No trial and no answer is larger. Under "keep", the most rows that go through the model at
            once.
        memory_limit: What training may use: bytes, "24GiB", "16 gb" or "80%".
        margin: The share that is taken off the largest size that fits in memory.
        tolerance: How closely the largest size is found, as a share; 0 finds it exactly.
        multiple_of: Round the answer down to a multiple of this.
        steps_per_trial: The fewest steps that are run at the answer.
        training: False sizes inference.
        objective: "memory" takes the largest size that fits, "quality" the largest that costs no accuracy, and
            "throughput" the smallest within 5% of the best speed. "auto" is "quality".
        min_steps_per_epoch: Never grow so far that an epoch has fewer updates (a callback's None: 16).
        effective_batch_size: Reach exactly this many samples per update, in parts if need be. "keep": as many as
            your run has.
        val_batch_size: "auto" is the training size, or less if need be. "keep" or a number is that size, checked.
        base_batch_size: The effective batch that the rate was tuned for, if not your run's.
        lr_scaling: "auto" (by optimizer), "linear", "sqrt", None, or a function of the ratio.
        max_lr_factor: A ceiling on the rate's factor, or None.
        remember: Store the answer, so that the same job later needs one trial. See BATCHFIT_CACHE.
        verbose: Show progress and a short summary.
    """

def explain(
    target: Any,
    data: Any = None,
    *,
    batch_size: int | None = None,
    sample: Any = None,
    val_data: Any = None,
    optimizer: Any = None,
    loss_fn: Callable[..., Any] | None = None,
    compute_loss: Callable[..., Any] | None = None,
    autocast: Any = None,
    state: Any = None,
    trainer: Any = None,
    memory_limit: int | float | str | None = None,
    training: bool = True,
    verbose: bool = False,
) -> Report:
    """Say where the memory of a train step goes at `batch_size`, and what is wrong, if anything.

    It runs small steps only, so the size need not fit, and a torch model may be on the `meta` device.
    With `memory_limit`, findings are judged against that budget instead of this machine's.

    Args:
        target: What `find_max_batch` takes. So are `data` and the keywords from `sample` to `trainer`.
        batch_size: The size to report on, if not that of the loader or the trainer.
        memory_limit: What training may use: bytes, "24GiB", "16 gb" or "80%".
        training: False sizes inference.
        verbose: Show progress and a short summary.
    """
