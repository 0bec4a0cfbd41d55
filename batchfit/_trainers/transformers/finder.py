"""The overrides through which a plan reaches a `Trainer`."""

import contextlib
from collections.abc import Callable
from typing import Any

import transformers

from batchfit._backends import private_names
from batchfit._backends.torch import sharding
from batchfit._backends.torch.devices import device_for
from batchfit._command import dry_run
from batchfit._core.errors import warn
from batchfit._core.options import Options
from batchfit._core.progress import Progress
from batchfit._core.recovery import Recovery
from batchfit._core.report import NothingFitsError
from batchfit._core.result import Result
from batchfit._explain.leaks import Watcher
from batchfit._recovery.execution import Execution
from batchfit._trainers import driver
from batchfit._trainers.first_updates import FirstUpdates
from batchfit._trainers.overrides import LastingOverride, Override
from batchfit._trainers.transformers import internals, last_batch
from batchfit._trainers.transformers.adapter import TransformersAdapter, history_in, reading_marked_states
from batchfit._trainers.transformers.recovery import StepRecovery
from batchfit._trainers.transformers.workload import TrainerWorkload


def is_attached(trainer: transformers.Trainer) -> bool:
    return isinstance(trainer.evaluation_loop, Override)


def _show_to_integrations(trainer: transformers.Trainer, ours: dict[str, float], run: contextlib.ExitStack) -> None:
    """They log `args.to_dict()` as training begins. Other code may make arguments of it, and gets it as it is."""

    def on_train_begin(original: Callable[..., Any], args: Any, *others: Any, **kwargs: Any) -> Any:
        with Override(args, "to_dict", lambda to_dict: to_dict() | ours):
            return original(args, *others, **kwargs)

    for callback in trainer.callback_handler.callbacks:
        if any(kind.__module__.startswith("transformers.integrations") for kind in type(callback).__mro__):
            run.enter_context(Override(callback, "on_train_begin", on_train_begin))


class Finder:
    """What `attach` returns.

    Attributes:
        result: What the latest `train()` found. None if its step could not be tried.
        recoveries: The errors that this rank has survived since the latest `train()` began.
    """

    def __init__(self, trainer: transformers.Trainer, options: Options, sample: Any) -> None:
        self._trainer, self._options, self._sample = trainer, options, sample
        self.result: Result | None = None
        self.recoveries: list[Recovery] = []
        self._execution = Execution()
        self._overrides: list[Override] = []
        if name := private_names.missing(*internals.LIBRARIES):
            if dry_run():
                private_names.require(*internals.LIBRARIES)
            warn(f"batchfit relies on {name}, which this release does not have, so it leaves the trainer alone.")
            return
        internals.refuse_unsupported(trainer)
        self._overrides += [
            LastingOverride(trainer, "train", self._reading_our_checkpoints),
            internals.around_training(trainer, self._train),
            LastingOverride(trainer, "evaluation_loop", self._evaluate),
        ]

    def detach(self) -> None:
        """Leave later calls of the trainer alone."""
        for override in self._overrides:
            override.undo()

    def _reading_our_checkpoints(self, train: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with reading_marked_states():
            return train(*args, **kwargs)

    def _train(self, loop: Callable[..., Any], batch_size: int | None = None, **arguments: Any) -> Any:
        internals.refuse_unsupported(self._trainer)
        with contextlib.ExitStack() as run:
            self._size(arguments.get("resume_from_checkpoint"), run)
            size = self._trainer.args.per_device_train_batch_size
            try:
                return loop(batch_size=size if self.result else batch_size, **arguments)
            except Exception as error:
                if sharding.is_sharded(self._trainer.model):
                    sharding.note_that_errors_end_the_run(error)
                raise

    def _size(self, checkpoint: str | None, run: contextlib.ExitStack) -> None:
        trainer, options, history = self._trainer, self._options, history_in(checkpoint)
        internals.shard_model(trainer)
        self.result, self.recoveries, self._execution = None, [], Execution()
        workload = first_updates = None
        with Progress(options.verbose and trainer.is_world_process_zero()) as progress:
            try:
                workload = TrainerWorkload(trainer, options, progress, self._sample)
                decision = driver.decide(workload, options, progress, history)
            except Exception as error:
                # Where the own size runs out of memory first, the search takes the step's error for a matter of size.
                cause = (error.__context__ if isinstance(error, NothingFitsError) else None) or error
                has_lost_rows = workload is None and progress.streams_drawn_from
                if has_lost_rows or not driver.may_go_on_after(cause, history.plan):
                    raise
            else:
                decision, self.result = driver.apply(decision, TransformersAdapter(trainer, workload, history, run))
                self._execution, first_updates = decision.limits.execution, FirstUpdates(decision)
                progress.say(str(self.result))
                _show_to_integrations(trainer, driver.hyperparameters(self.result), run)
        if workload:
            self._watch_steps(workload, first_updates, run)

    def _watch_steps(
        self, workload: TrainerWorkload, first_updates: FirstUpdates | None, run: contextlib.ExitStack
    ) -> None:
        trainer, options = self._trainer, self._options
        if workload.is_sharded and not workload.keeps_whole_gradients:
            run.enter_context(internals.reducing_each_batch(trainer))
        recovery = None
        if workload.can_split or self._execution.is_needed:
            recovery = StepRecovery(
                trainer, "training", options, self.recoveries, self._execution, generates=workload.generates
            )
            run.callback(recovery.close)
            if recipe := self._execution.recipe:
                run.enter_context(recovery.regrouping(round(recipe.batch_size * workload.rows_per_example)))
                if workload.user_sizes.batch_size == recipe.batch_size > trainer.args.per_device_train_batch_size:
                    run.enter_context(last_batch.filled_as_for(trainer, recipe.batch_size))
        device = device_for(trainer.args.device, list)
        watcher = Watcher(lambda: [device], quiet_steps=(self.result and self.result.steps_per_epoch) or 0)

        def watched(draw: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            watcher.step()
            batches, items = draw(*args, **kwargs)
            if first_updates:
                first_updates.check_accumulation(trainer.args.gradient_accumulation_steps, trainer.state.global_step)
                for batch in batches:
                    first_updates.check_batch(batch)
            if recovery:
                recovery.note_update(batches)
            return batches, items

        run.enter_context(Override(trainer, "get_batch_samples", watched))

    def _evaluate(self, loop: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        trainer = self._trainer
        with contextlib.ExitStack() as stack:
            # Without this, every batch's logits stay on the device until the loop ends.
            if trainer.args.eval_accumulation_steps is None:
                trainer.args.eval_accumulation_steps = 1
                stack.callback(setattr, trainer.args, "eval_accumulation_steps", None)
            if self._options.recover and not (trainer.is_fsdp_enabled or sharding.is_sharded(trainer.model)):
                stage = "validation" if trainer.is_in_train else "test"
                execution = self._execution if trainer.is_in_train else Execution.after(self.result)
                stack.callback(StepRecovery(trainer, stage, self._options, self.recoveries, execution).close)
            return loop(*args, **kwargs)
