"""`find_max_batch` and `explain`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Unpack

from batchfit._api.targets import Inputs, with_workload
from batchfit._core.errors import InputError
from batchfit._core.options import (
    CALL_DEFAULTS,
    CallOptions,
    ExplainOptions,
    as_count,
    read_options,
    shows_options,
)
from batchfit._core.progress import Progress
from batchfit._core.report import Report
from batchfit._core.result import Result
from batchfit._explain import explain as explaining
from batchfit._search.sizing import find_sizes
from batchfit._trial.workload import Workload


@shows_options(CallOptions, **CALL_DEFAULTS)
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
    **options: Unpack[CallOptions],
) -> Result:
    """Find the largest safe batch size by running real train steps, and the learning rate to go with it.

    The call changes nothing. `rebatch()` and `scale_learning_rate()` apply its advice.

    Args:
        target: A function `step(batch_size)`, a `torch.nn.Module`, a compiled `keras.Model` or a
            `LightningModule`.
        data: The training set, in any form that its framework trains on. Its length caps the batch.
        sample: One batch, repeated to any size. Beside `data`, it is taken as the worst case.
        val_data: Validation data, which gets its own trials and size.
        optimizer: The optimizer that a torch module or a step function trains with.
        loss_fn: `loss_fn(output, target)`, for a torch module.
        compute_loss: `compute_loss(model, batch)`, for any other layout.
        autocast: `torch.bfloat16` or `torch.float16`, if training uses it.
        state: What a step function changes, to be put back: `[model, optimizer, scaler, ...]`.
        trainer: The trainer that a `LightningModule` will run under.
        **options: See docs/options.md.

    Raises:
        NothingFitsError: Not even `min_batch_size` fits. Its `report` says why.
    """
    settings = read_options(options, find_max_batch, "find_max_batch()")
    inputs = Inputs(target, data, sample, val_data, optimizer, loss_fn, compute_loss, autocast, state, trainer)

    def search(workload: Workload) -> Result:
        if not workload.device.is_real:
            raise InputError(
                "The model is on the meta device, where no size can run. "
                'For an estimate, use batchfit.explain(...).max_batch("24GiB").'
            )
        return find_sizes(workload, settings, progress)

    with Progress(settings.verbose) as progress:
        result = with_workload(inputs, settings, progress, search)
        progress.say(str(result))
    return result


@shows_options(ExplainOptions, verbose=False)
def explain(
    target: Any,
    data: Any = None,
    *,
    batch_size: int,
    sample: Any = None,
    val_data: Any = None,
    optimizer: Any = None,
    loss_fn: Callable[..., Any] | None = None,
    compute_loss: Callable[..., Any] | None = None,
    autocast: Any = None,
    state: Any = None,
    trainer: Any = None,
    **options: Unpack[ExplainOptions],
) -> Report:
    """Say where the memory of a train step goes at `batch_size`, and what is wrong, if anything.

    It runs small steps only, so the size need not fit, and a torch model may be on the `meta` device.
    The inputs are those of `find_max_batch`. With `memory_limit`, findings are judged against that budget
    instead of this machine's.
    """
    settings = read_options(options, explain, "explain()")
    size = as_count("batch_size", batch_size)
    inputs = Inputs(target, data, sample, val_data, optimizer, loss_fn, compute_loss, autocast, state, trainer)
    with Progress(settings.verbose) as progress:
        report = with_workload(
            inputs, settings, progress, lambda each: explaining.explain(each, size, settings, progress)
        )
        progress.say(str(report))
    return report
