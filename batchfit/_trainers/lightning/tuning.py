"""The Tuner's search, and what it leaves on the trainer for the run that follows."""

from collections.abc import Callable
from typing import Any

from batchfit._core.options import Options
from batchfit._core.progress import Progress
from batchfit._core.result import Result
from batchfit._trainers.lightning import internals, length, standalone
from batchfit._trainers.lightning.adapter import LightningAdapter
from batchfit._trainers.lightning.base import LightningModule, Trainer
from batchfit._trainers.lightning.callback import FromTuner, Sizing
from batchfit._trainers.lightning.workload import LightningWorkload


def tune(
    trainer: Trainer,
    module: LightningModule,
    start: Callable[[], object],
    options: Options,
    attribute: str,
    sample: Any,
) -> tuple[Result, int]:
    """`start` calls `fit` or its like. The number is the size of the batches that the loaders get."""

    def search() -> tuple[LightningWorkload, LightningAdapter, Result, list[Any]]:
        workload = LightningWorkload(trainer, options, progress, sample, attribute)
        adapter = LightningAdapter(trainer, workload, options)
        adapter.search(progress)
        result = adapter.foreseen()
        return workload, adapter, result, adapter.loaders()

    with Progress(options.verbose and trainer.is_global_zero) as progress:
        workload, adapter, result, loaded = standalone.run_started(trainer, start, search)
        reminder = "the next fit of this same trainer scales the rate"
        progress.say(str(result if result.lr_factor == 1 else result.with_notes(reminder)))
    size = adapter.decision.plan.batch_size
    adapter.set_attributes(size, result.val_batch_size)
    if workload.train.is_hook and workload.train.attribute_value(size) is None:
        workload.attribute.set(size)  # a hyperparameter that is only logged
    for source, loaders in loaded:
        source.show(loaders)
    if options.training:
        internals.show_epoch_length(trainer, length.batches_per_epoch(trainer, workload.train, size))
        others = [callback for callback in trainer.callbacks if not isinstance(callback, Sizing)]
        trainer.callbacks[:] = [FromTuner(options, adapter, result, module), *others]
    return result, size
