"""The overrides through which a plan reaches a `Trainer`."""

import contextlib
from collections.abc import Callable
from typing import Any

from batchfit._backends.torch import sharding
from batchfit._backends.torch.devices import device_for
from batchfit._core.errors import BatchFitError, warn
from batchfit._core.options import Options
from batchfit._core.progress import Progress
from batchfit._core.recovery import Recovery
from batchfit._core.report import NothingFitsError
from batchfit._core.result import Result
from batchfit._core.text import in_one_line
from batchfit._explain.leaks import Watcher
from batchfit._hosts import driver
from batchfit._hosts.overrides import Override
from batchfit._hosts.transformers import internals, last_batch
from batchfit._hosts.transformers.host import TrainerHost, history_in
from batchfit._hosts.transformers.recovery import Net
from batchfit._hosts.transformers.workload import TrainerWorkload
from batchfit._plan.history import History
from batchfit._recovery.shortage import Splitting
from batchfit._trial.oom import is_oom, poisons_the_device


def _is_the_steps_own(error: BaseException) -> bool:
    return not (isinstance(error, BatchFitError) or is_oom(error) or poisons_the_device(error))


def _decided(
    workload: TrainerWorkload, options: Options, progress: Progress, history: History
) -> driver.Decision | None:
    """None if the step needs what only the running loop has, and the user's own sizes will do."""
    try:
        return driver.decide(workload, options, progress, history)
    except Exception as error:
        earlier = (history.plan or workload.own).effective_batch_size
        keeps_the_recipe = options.effective_batch_size == "keep" and earlier == workload.own.effective_batch_size
        # Where the own size runs out of memory first, the search takes the step's error for a matter of size.
        cause = error.__context__ if isinstance(error, NothingFitsError) else error
        if not (keeps_the_recipe and cause and _is_the_steps_own(cause)):
            raise
        warn(
            f"batchfit could not try this step before training ({type(cause).__name__}: {in_one_line(cause):.160}), "
            "so the run keeps your own sizes. Trials have no scheduler, and call no callback."
        )
    return None


class Finder:
    """What `attach` returns.

    Attributes:
        result: What the latest `train()` found. None if its step could not be tried.
        recoveries: The errors that this rank has survived since the latest `train()` began.
    """

    def __init__(self, trainer: Any, options: Options, sample: Any) -> None:
        self._trainer, self._options, self._sample = trainer, options, sample
        self.result: Result | None = None
        self.recoveries: list[Recovery] = []
        self._splitting = Splitting()
        self._overrides = [
            internals.around_training(trainer, self._train),
            Override(trainer, "evaluation_loop", self._evaluate),
        ]

    def detach(self) -> None:
        """Leave later calls of the trainer alone."""
        for override in self._overrides:
            override.undo()

    def _train(self, loop: Callable[..., Any], batch_size: int | None = None, **arguments: Any) -> Any:
        internals.refuse_unsupported(self._trainer)
        with contextlib.ExitStack() as run:
            size = self._size(arguments.get("resume_from_checkpoint"), run)
            try:
                return loop(batch_size=size or batch_size, **arguments)
            except Exception as error:
                if sharding.is_sharded(self._trainer.model):
                    sharding.note_that_errors_end_the_run(error)
                raise

    def _size(self, checkpoint: str | None, run: contextlib.ExitStack) -> int | None:
        """Returns the size of the batches that the trainer is to draw, if a search has found one."""
        trainer, options, history = self._trainer, self._options, history_in(checkpoint)
        internals.shard_model(trainer)
        with Progress(options.verbose and trainer.is_world_process_zero()) as progress:
            workload = TrainerWorkload(trainer, options, progress, self._sample)
            self.result, self.recoveries, self._splitting = None, [], Splitting()
            if decision := _decided(workload, options, progress, history):
                _, self.result = driver.apply(decision, TrainerHost(trainer, workload, history, run))
                self._splitting = decision.limits.splitting
                progress.say(str(self.result))
        if workload.is_sharded and not workload.keeps_whole_gradients:
            run.enter_context(internals.reducing_each_batch(trainer))
        if workload.can_split or self._splitting.is_needed:
            run.callback((net := Net(trainer, "training", options, self.recoveries, self._splitting)).close)
            if recipe := self._splitting.recipe:
                run.enter_context(net.regrouping(round(recipe.batch_size * workload.rows_per_example)))
                if workload.own.batch_size == recipe.batch_size > trainer.args.per_device_train_batch_size:
                    run.enter_context(last_batch.filled_as_for(trainer, recipe.batch_size))
        device = device_for(trainer.args.device, list)
        watcher = Watcher(lambda: [device], quiet_steps=(self.result and self.result.steps_per_epoch) or 0)

        def watched(draw: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            watcher.step()
            return draw(*args, **kwargs)

        run.enter_context(Override(trainer, "get_batch_samples", watched))
        return decision.plan.batch_size if decision else None

    def _evaluate(self, loop: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        trainer = self._trainer
        with contextlib.ExitStack() as stack:
            # Without this, every batch's logits stay on the device until the loop ends.
            if trainer.args.eval_accumulation_steps is None:
                trainer.args.eval_accumulation_steps = 1
                stack.callback(setattr, trainer.args, "eval_accumulation_steps", None)
            if self._options.recover and not (trainer.is_fsdp_enabled or sharding.is_sharded(trainer.model)):
                stage = "validation" if trainer.is_in_train else "test"
                splitting = self._splitting if trainer.is_in_train else Splitting.after(self.result)
                stack.callback(Net(trainer, stage, self._options, self.recoveries, splitting).close)
            return loop(*args, **kwargs)
