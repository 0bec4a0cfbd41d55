"""Stops a run that batchfit has resized from resuming, without batchfit, at other sizes than its rate is for."""

from collections.abc import Mapping
from typing import Any

from batchfit._core.errors import InputError
from batchfit._trainers.lightning import checkpoints, strategies
from batchfit._trainers.lightning.base import Trainer
from batchfit._trainers.lightning.callback import Sizing


def refuse_other_sizes(trainer: Trainer, checkpoint: Mapping[str, Any]) -> None:
    if trainer.state.fn != "fit" or any(isinstance(callback, Sizing) for callback in trainer.callbacks):
        return
    devices = strategies.data_parallel_ranks(trainer)
    plan, schedule_sizes = checkpoints.read(checkpoint, devices)
    if plan is None or not plan.is_resized:
        return
    if schedule_sizes is None:  # then it is the run that the user would have typed
        trainer.fit_loop.setup_data()
        rows = getattr(getattr(trainer.train_dataloader, "batch_sampler", None), "batch_size", 0)
        if rows * devices * trainer.accumulate_grad_batches == plan.effective_batch_size:
            return
    raise InputError(
        f"batchfit had given this checkpoint's run {plan.effective_batch_size:,} samples per update, and a learning "
        "rate and a schedule to match. Without it the run would leave their curve. Add batchfit.lightning.BatchFit() "
        "to the callbacks again."
    )
