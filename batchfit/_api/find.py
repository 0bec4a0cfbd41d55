"""`find_max_batch` and `explain`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from batchfit._api.targets import Inputs, with_workload
from batchfit._core.errors import InputError
from batchfit._core.options import CALL_OPTIONS, EXPLAIN_OPTIONS, as_count
from batchfit._core.progress import Progress
from batchfit._core.report import Report
from batchfit._core.result import Result
from batchfit._explain.explain import report_on
from batchfit._plan.history import History
from batchfit._trainers.driver import decide
from batchfit._trial.ranks import Needs
from batchfit._trial.workload import Workload


@CALL_OPTIONS.shown_by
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
    **options: Any,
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
    """
    settings = dataclasses.replace(CALL_OPTIONS.read(options, find_max_batch), state=state)
    inputs = Inputs(target, data, sample, val_data, optimizer, loss_fn, compute_loss, autocast, state, trainer)

    def search(workload: Workload) -> Result:
        if not workload.device.is_real:
            raise InputError(
                "The model is on the meta device, where no size can run. "
                'For an estimate, use batchfit.explain(...).max_batch("24GiB").'
            )
        decision = decide(workload, settings, progress, History())
        return decision.result(decision.scaled_rate)

    ranks = inputs.ranks(Needs.TRAINING if settings.training else Needs.INFERENCE)
    with Progress(settings.verbose and ranks.is_first) as progress:
        result = with_workload(inputs, ranks, settings, progress, search)
        progress.say(str(result))
    return result


@EXPLAIN_OPTIONS.shown_by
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
    **options: Any,
) -> Report:
    """Say where the memory of a train step goes at `batch_size`, and what is wrong, if anything.

    It runs small steps only, so the size need not fit, and a torch model may be on the `meta` device.
    With `memory_limit`, findings are judged against that budget instead of this machine's.

    Args:
        target: What `find_max_batch` takes. So are `data` and the keywords from `sample` to `trainer`.
        batch_size: The size to report on, if not that of the loader or the trainer.
    """
    settings = dataclasses.replace(EXPLAIN_OPTIONS.read(options, explain), state=state)
    given = None if batch_size is None else as_count("batch_size", batch_size)
    inputs = Inputs(target, data, sample, val_data, optimizer, loss_fn, compute_loss, autocast, state, trainer)
    ranks = inputs.ranks(Needs.REPORT)
    with Progress(settings.verbose) as progress:

        def work(workload: Workload) -> Report:
            if not (size := given or workload.run.batch_size):
                raise InputError("The data has no batch size of its own. Pass batch_size=, the size to report on.")
            return workload.with_what_it_needs(functools.partial(report_on, workload, size, settings, progress))

        report = with_workload(inputs, ranks, settings, progress, work)
        progress.say(str(report))
    return report
