"""Starts a trainer only as far as a search needs, for the Tuner and for the calls."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from torch.utils.data import DataLoader

from batchfit._backends import private_names, registry
from batchfit._backends.torch import data as torch_data
from batchfit._core.errors import InputError
from batchfit._core.options import Options
from batchfit._core.progress import Progress
from batchfit._data import nodes
from batchfit._data.scan import READ_FROM_A_STREAM
from batchfit._trainers.lightning import internals, strategies
from batchfit._trainers.lightning.base import Callback, LightningModule, Trainer
from batchfit._trainers.lightning.workload import LightningWorkload
from batchfit._trainers.overrides import Override
from batchfit._trial.snapshot import Snapshot
from batchfit._trial.workload import Workload

Value = TypeVar("Value")


class _StopEarly(Callback):
    def __init__(self, work: Callable[[], Any]) -> None:
        self._work = work
        self.override: Override | None = None
        self.value: Any = None
        self.error: BaseException | None = None

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        def work(_: object) -> None:
            # Raised later, outside: Lightning would mark the trainer as failed, and turn Ctrl-C into an exit.
            try:
                internals.refuse_unsupported(trainer)
                self.value = self._work()
            except BaseException as error:
                self.error = error
            raise internals.exit_quietly(trainer)

        self.override = internals.before_optimizers(trainer, work)


def run_started(trainer: Trainer, start: Callable[[], object], work: Callable[[], Value]) -> Value:
    """`start` calls `fit` or its like. `work` runs in place of the loop."""
    if strategies.starts_processes_in_fit(trainer):
        raise InputError(
            f"{type(trainer.strategy).__name__} starts new processes for each call here, and an answer found in them "
            'would not reach the fit that follows. Use Trainer(callbacks=[BatchFit()]), or strategy="ddp".'
        )
    private_names.require(*internals.libraries_of(trainer))
    strategies.refuse_unsupported(trainer)
    if strategies.shards_the_model(trainer):
        raise InputError(
            f"{type(trainer.strategy).__name__} would shard the model for this search, and again for the fit that "
            "follows. Use Trainer(callbacks=[BatchFit()])."
        )
    stop = _StopEarly(work)
    try:
        with registry.random_state_kept(), internals.unobserved(trainer):
            trainer.callbacks.append(stop)
            start()
    finally:
        if stop.override:
            stop.override.undo()
    if stop.error:
        raise stop.error
    return stop.value


@contextlib.contextmanager
def _quiet(namespace: str) -> Iterator[None]:
    logger = logging.getLogger(f"{namespace}.utilities.rank_zero")
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        logger.setLevel(level)


def _as_loader(data: Any, name: str) -> Any:
    """Arrays and data sets, which Lightning would take for ready-made batches."""
    if nodes.is_array(data) or (isinstance(data, tuple | dict) and any(map(nodes.is_array, nodes.leaves(data)))):
        return DataLoader(torch_data.Columns(data, name), batch_size=2)
    is_data_set = hasattr(data, "__getitem__") and not isinstance(data, list | tuple | dict)
    return DataLoader(data, batch_size=2) if is_data_set else data


def with_module(
    module: LightningModule,
    trainer: Trainer,
    data: Any,
    val_data: Any,
    sample: Any,
    options: Options,
    progress: Progress,
    use: Callable[[Workload], Value],
) -> Value:
    if any(weight.is_meta for weight in module.parameters()) and not internals.is_overridden("configure_model", module):
        raise InputError(
            "A Trainer cannot start a module that is on the meta device. Pass explain() the torch module inside it, "
            "with its loss_fn= or compute_loss=, and its optimizer=."
        )
    lightning = internals.part(module)
    knows_the_run = trainer is not None
    if trainer is None:
        with _quiet(internals.namespace_of(module)):
            outputs = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
            trainer = lightning.Trainer(devices=1, max_epochs=1, **dict.fromkeys(outputs, False))
    elif not isinstance(trainer, lightning.Trainer):
        raise InputError(f"trainer={trainer!r} is not a Trainer of {lightning.__name__}, which the module is from.")
    rows = sample if data is None and not internals.is_overridden("train_dataloader", module) else data
    loader, val_loader = _as_loader(rows, "data"), _as_loader(val_data, "val_data")

    def start() -> object:
        if options.training:
            return trainer.fit(module, loader, val_loader)
        evaluate = trainer.validate if internals.is_overridden("validation_step", module) else trainer.predict
        return evaluate(module, loader)

    def work() -> Value:
        workload = LightningWorkload(trainer, options, progress, sample)
        run = workload.run if knows_the_run else dataclasses.replace(workload.run, length=None)
        if workload.train.has_drawn_rows:
            run = run.with_note(READ_FROM_A_STREAM)
        if loader is not rows:  # the size is that of our own loader, and a sample's length is not the data's
            facts = dataclasses.replace(run.data.unchecked(), batch_size=None, rows=None if data is None else run.rows)
            run = dataclasses.replace(run, data=facts)
        workload.run = run
        workload.can_split = workload.has_executor = workload.outlives_errors = False
        return use(workload)

    if sample is None:
        torch_data.refuse_stream(loader, "training")
    torch_data.refuse_stream(val_loader, "validation")
    # Some precisions convert the weights for good.
    converts = str(trainer.precision).endswith("true") and not str(trainer.precision).startswith("32")
    with Snapshot(registry.savers(), [module] if converts else []), internals.module_left_detached(module):
        return run_started(trainer, start, work)
