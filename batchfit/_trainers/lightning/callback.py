"""The hooks through which a plan reaches a fit."""

import contextlib
import json
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from batchfit._backends import private_names
from batchfit._backends.torch import sharding
from batchfit._backends.torch.devices import device_for
from batchfit._core.errors import warn
from batchfit._core.options import Options
from batchfit._core.progress import Progress
from batchfit._core.recovery import Recovery
from batchfit._core.result import Result
from batchfit._data.nodes import Batch
from batchfit._explain.leaks import Watcher
from batchfit._recovery.execution import Execution
from batchfit._trainers import driver
from batchfit._trainers.first_updates import FirstUpdates
from batchfit._trainers.lightning import checkpoints, internals, length, strategies
from batchfit._trainers.lightning.adapter import LightningAdapter
from batchfit._trainers.lightning.attribute import Attribute, saving_users_value
from batchfit._trainers.lightning.base import Callback, Trainer
from batchfit._trainers.lightning.hyperparameters import Hyperparameters
from batchfit._trainers.lightning.live_rate import LiveRate
from batchfit._trainers.lightning.recovery import StepRecovery, recovers
from batchfit._trainers.lightning.workload import LightningWorkload
from batchfit._trainers.overrides import Override

_MAILBOX_BYTES = 1 << 16


class Sizing(Callback):
    #: Set on the one that the entry point adds, so that any other wins over it.
    gives_way = False
    #: The attributes that the latest fit raised.
    _raised_for_the_fit: Sequence[str] = ()
    _attribute_in_validation: tuple[str, int] | None = None
    _evaluation: contextlib.ExitStack | None = None
    _recovery: StepRecovery | None = None
    _is_left_alone = False
    #: For a checkpoint that comes after the search, as those of sharded runs do.
    _late_recount: float | None = None
    _execution = Execution()
    _rows_per_rank: int | None = None
    _saving: Override | None = None

    def __init__(self, options: Options, attribute: str = "batch_size", sample: Any = None) -> None:
        self._options, self._attribute, self._sample = options, attribute, sample
        # Spawned ranks get a copy of this object. Shared memory is the one part that they can write back to.
        self._mailbox = torch.zeros(_MAILBOX_BYTES, dtype=torch.uint8, device="cpu").share_memory_()
        self.recoveries: list[Recovery] = []
        self._record: dict[str, Any] | None = None
        self._checkpoint: dict[str, Any] | None = None
        self._user_accumulation: tuple[int, int] | None = None
        self._cleanup: contextlib.ExitStack | None = None
        self._live_rate: LiveRate | None = None
        self._watcher: Watcher | None = None

    @property
    def result(self) -> Result | None:
        """What the latest fit found. None if its search failed, and the run went on as it was written."""
        text = self._mailbox.numpy().tobytes().rstrip(b"\0")
        return Result.from_dict(json.loads(text)) if text else None

    def _publish(self, result: Result, trainer: Trainer) -> None:
        if trainer.local_rank == 0 or not strategies.starts_processes_in_fit(trainer):
            text = json.dumps(result.to_dict()).encode().ljust(_MAILBOX_BYTES, b"\0")
            self._mailbox.copy_(torch.frombuffer(bytearray(text), dtype=torch.uint8))

    def __getstate__(self) -> dict[str, Any]:
        """A module that is pickled during a fit takes its trainer along, and with it this callback."""
        return vars(self) | dict.fromkeys(
            ("_cleanup", "_evaluation", "_recovery", "_live_rate", "_watcher", "_checkpoint", "_saving")
        )

    def setup(self, trainer: Trainer, pl_module: torch.nn.Module, stage: str) -> None:
        if stage != "fit":  # nothing was tried for it, and a larger batch could drop other rows
            attributes = [Attribute(trainer, name) for name in self._raised_for_the_fit]
            self._hold({found: min(found.value or 0, found.users_value or 0) for found in attributes})
        outranked = self.gives_way and any(
            isinstance(callback, Sizing) and not callback.gives_way for callback in trainer.callbacks
        )
        self._is_left_alone = outranked or bool(private_names.missing(*internals.libraries_of(trainer)))
        self._execution = Execution.after(self.result)
        if stage == "fit":
            self.recoveries = []
        if stage != "fit" or outranked or trainer.fast_dev_run or not trainer.limit_train_batches:
            return
        internals.refuse_unsupported(trainer)
        self._checkpoint, self._cleanup = None, contextlib.ExitStack()
        self._until_teardown(internals.before_optimizers(trainer, lambda make: self._size(trainer, make)))

    def _hold(self, values: dict[Attribute, int]) -> None:
        """Sets attributes until the next call."""
        if self._evaluation:
            self._evaluation.close()
        self._evaluation = contextlib.ExitStack()
        for attribute, value in values.items():
            self._evaluation.enter_context(attribute.at(value))

    def _start_recovery(self, trainer: Trainer, pl_module: torch.nn.Module) -> None:
        """Starts recovery, which `setup` cannot: there the model is not yet wrapped for DDP."""
        is_needed = self._execution.is_needed or recovers(trainer, self._options)
        if is_needed and not (self._is_left_alone or self._recovery):
            self._recovery = StepRecovery(trainer, self._options, self.recoveries, self._execution, self._rows_per_rank)

    on_test_start = on_predict_start = _start_recovery

    def on_train_start(self, trainer: Trainer, pl_module: torch.nn.Module) -> None:
        self.on_train_epoch_start(trainer, pl_module)  # a fit that resumes in mid-epoch does not call it

    def on_train_epoch_start(self, trainer: Trainer, pl_module: torch.nn.Module) -> None:
        self._start_recovery(trainer, pl_module)
        if self._recovery:
            self._recovery.watch_weights()

    def on_validation_start(self, trainer: Trainer, pl_module: torch.nn.Module) -> None:
        self._start_recovery(trainer, pl_module)
        if self._attribute_in_validation:
            name, value = self._attribute_in_validation
            self._hold({Attribute(trainer, name): value})

    def on_validation_end(self, trainer: Trainer, pl_module: torch.nn.Module) -> None:
        if self._attribute_in_validation:
            self._hold({})

    def on_load_checkpoint(self, trainer: Trainer, pl_module: torch.nn.Module, checkpoint: dict[str, Any]) -> None:
        if self._late_recount:
            internals.recount_batches(checkpoint, self._late_recount)
        self._checkpoint = checkpoint if self._cleanup and self._watcher is None else None

    def _searched(self, trainer: Trainer, progress: Progress) -> LightningAdapter | None:
        if self._user_accumulation and trainer.accumulate_grad_batches == self._user_accumulation[1]:
            trainer.accumulate_grad_batches = self._user_accumulation[0]  # what the previous fit set is not the user's
        workload, self._is_left_alone = None, True
        try:
            private_names.require(*internals.libraries_of(trainer))
            workload = LightningWorkload(trainer, self._options, progress, self._sample, self._attribute)
            adapter = LightningAdapter(trainer, workload, self._options, self._checkpoint)
            adapter.search(progress)
        except Exception as error:
            earlier, _ = checkpoints.read(self._checkpoint or {}, strategies.data_parallel_ranks(trainer))
            if (workload is None and progress.streams_drawn_from) or not driver.may_go_on_after(error, earlier):
                raise
            self._mailbox.zero_()
            for loaders in filter(None, (workload.train, workload.val) if workload else ()):
                self._until_teardown(loaders.resize(trainer, loaders.user_size))  # with the rows that were drawn
            return None
        self._user_accumulation = (workload.run.accumulation, adapter.decision.plan.accumulation_steps)
        self._is_left_alone = False
        return adapter

    def _until_teardown(self, override: Override) -> None:
        assert self._cleanup
        self._cleanup.callback(override.undo)

    def _size(self, trainer: Trainer, make_optimizers: Callable[[], None]) -> None:
        assert self._cleanup
        if path := strategies.path_of_late_checkpoint(trainer):
            self._checkpoint = checkpoints.read_ahead(path)
        with Progress(self._options.verbose and trainer.is_global_zero) as progress:
            if (adapter := self._searched(trainer, progress)) is None:
                self._record = self._checkpoint = None
                make_optimizers()
                return
            result = adapter.apply(make_optimizers, self._cleanup)
            self._announce(result, progress)
        self._record, self._live_rate, self._checkpoint = adapter.record, adapter.live_rate, None
        self._late_recount = adapter.batches_for_one if path else None
        self._execution, self._rows_per_rank = adapter.applied.limits.execution, adapter.rows_per_rank
        self._raised_for_the_fit = adapter.attributes_for_evaluation(adapter.applied)
        self._attribute_in_validation = adapter.attribute_in_validation()
        self._publish(result, trainer)
        logged = Hyperparameters(trainer.loggers if trainer.is_global_zero else (), driver.hyperparameters(result))
        self._cleanup.callback(logged.close)
        if self._saving:
            self._saving.undo()
        self._saving = saving_users_value(trainer, adapter.attribute_name) if result.lr_factor != 1 else None
        first_updates, is_scheduled = FirstUpdates(adapter.applied), length.schedules_accumulation(trainer)

        def check(batch: Batch) -> None:
            logged.log_if_the_user_has_not()
            first_updates.check_batch(batch)
            if not is_scheduled:
                first_updates.check_accumulation(trainer.accumulate_grad_batches, internals.updates_done(trainer))

        self._until_teardown(internals.before_each_batch(trainer, check))
        device = device_for(trainer.strategy.root_device, list)
        batches = (result.steps_per_epoch or 0) * adapter.applied.plan.accumulation_steps
        self._watcher = Watcher(lambda: [device], quiet_steps=batches)

    def _announce(self, result: Result, progress: Progress) -> None:
        progress.say(str(result))

    def on_train_batch_start(self, trainer: Trainer, pl_module: torch.nn.Module, batch: Batch, batch_idx: int) -> None:
        if self._live_rate:
            self._live_rate.before_batch(batch_idx)
        if self._watcher:
            self._watcher.step()

    def on_save_checkpoint(self, trainer: Trainer, pl_module: torch.nn.Module, checkpoint: dict[str, Any]) -> None:
        if self._record:
            checkpoint[checkpoints.KEY] = dict(self._record)

    def teardown(self, trainer: Trainer, pl_module: torch.nn.Module, stage: str) -> None:
        self._hold({})
        if self._recovery:
            self._recovery.close()
        if self._cleanup:
            self._cleanup.close()
        self._attribute_in_validation = self._late_recount = None
        self._cleanup = self._recovery = self._live_rate = self._watcher = self._checkpoint = None

    def on_exception(self, trainer: Trainer, pl_module: torch.nn.Module, exception: BaseException) -> None:
        if self._watcher and strategies.shards_the_model(trainer):
            sharding.note_that_errors_end_the_run(exception)
        self.teardown(trainer, pl_module, "fit")


class FromTuner(Sizing):
    """Carries the Tuner's answer into the fits that follow."""

    def __init__(self, options: Options, adapter: LightningAdapter, answer: Result, module: torch.nn.Module) -> None:
        super().__init__(options)
        self._tuned, self._answer, self._module = adapter, answer, weakref.ref(module)
        adapter.searched_earlier = True
        self._raised_for_the_fit = adapter.attributes_for_evaluation(adapter.decision)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_tuned": None, "_module": type(None)}

    def _searched(self, trainer: Trainer, progress: Progress) -> LightningAdapter | None:
        if trainer.lightning_module is not self._module():
            warn("The Tuner sized another module than this one, so its learning rate is not scaled. Tune this one.")
            return None
        # A checkpoint's sizes and its rate come first.
        return super()._searched(trainer, progress) if self._checkpoint else self._tuned

    def _announce(self, result: Result, progress: Progress) -> None:
        if self._checkpoint:
            if (result.batch_size, result.lr_factor) != (self._answer.batch_size, self._answer.lr_factor):
                sizes = f"{result.batch_size:,} rows a batch and {result.effective_batch_size:,} an update"
                progress.say(
                    f"batchfit: the checkpoint overrides the Tuner, so the run goes on with {sizes}, at its rate"
                )
            return
        if result.lr_factor != self._answer.lr_factor:
            progress.say(f"batchfit: going by what you set after the search, the rate is {result.learning_rate:.3g}")
        for note in result.notes[len(self._answer.notes) :]:
            progress.say(f"batchfit: {note}")
