"""The overrides through which a plan reaches a `Trainer`."""

import contextlib
from collections.abc import Callable
from typing import Any

from batchfit._backends.torch.devices import device_for
from batchfit._core.options import Options
from batchfit._core.progress import Progress
from batchfit._core.recovery import Recovery
from batchfit._core.result import Result
from batchfit._explain.leaks import Watcher
from batchfit._hosts import driver
from batchfit._hosts.overrides import Override
from batchfit._hosts.transformers import internals
from batchfit._hosts.transformers.host import TrainerHost, history_in
from batchfit._hosts.transformers.recovery import Net
from batchfit._hosts.transformers.regrouping import Weighing, weigh_as_the_own_run
from batchfit._hosts.transformers.workload import TrainerWorkload
from batchfit._recovery.shortage import Splitting


class Finder:
    """What `attach` returns.

    Attributes:
        result: What the latest `train()` found.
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
            result = self._size(arguments.get("resume_from_checkpoint"), run)
            return loop(batch_size=result.batch_size, **arguments)

    def _size(self, checkpoint: str | None, run: contextlib.ExitStack) -> Result:
        trainer, options, history = self._trainer, self._options, history_in(checkpoint)
        with Progress(options.verbose and trainer.is_world_process_zero()) as progress:
            workload = TrainerWorkload(trainer, options, progress, self._sample)
            decision = driver.decide(workload, options, progress, history)
            self.result = result = driver.apply(decision, TrainerHost(trainer, workload, history, run))
            progress.say(str(result))
        self.recoveries, self._splitting = [], decision.limits.splitting
        if options.recover:
            run.callback(Net(trainer, "training", options, self.recoveries, self._splitting).close)
        if workload.weighing in (Weighing.BATCHES, Weighing.SUMMED_BATCHES):
            weigh_as_the_own_run(trainer, workload.own.batch_size, workload.weighing, run)
        device = device_for(trainer.args.device, list)
        watcher = Watcher(lambda: [device], quiet_steps=result.steps_per_epoch or 0)

        def watched(draw: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            watcher.step()
            return draw(*args, **kwargs)

        run.enter_context(Override(trainer, "get_batch_samples", watched))
        return result

    def _evaluate(self, loop: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        trainer = self._trainer
        with contextlib.ExitStack() as stack:
            # Without this, every batch's logits stay on the device until the loop ends.
            if trainer.args.eval_accumulation_steps is None:
                trainer.args.eval_accumulation_steps = 1
                stack.callback(setattr, trainer.args, "eval_accumulation_steps", None)
            if self._options.recover:
                stage = "validation" if trainer.is_in_train else "test"
                splitting = self._splitting if trainer.is_in_train else Splitting.after(self.result)
                stack.callback(Net(trainer, stage, self._options, self.recoveries, splitting).close)
            return loop(*args, **kwargs)
