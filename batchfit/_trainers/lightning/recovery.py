"""Puts the executor under Lightning's steps."""

import contextlib
import functools
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch

from batchfit._backends.torch.devices import device_for
from batchfit._backends.torch.in_parts import GradientWork
from batchfit._backends.torch.work import TorchWork, Tracked, TrainingWork
from batchfit._core.options import Options
from batchfit._core.recovery import Recovery
from batchfit._data.batches import rows_of
from batchfit._data.nodes import Batch
from batchfit._recovery.attempt import Policy
from batchfit._recovery.by_length.cutter import cutter_for
from batchfit._recovery.execution import Execution
from batchfit._recovery.executor import Executor
from batchfit._recovery.merging import Rules
from batchfit._recovery.parts import Part, Slice, Together
from batchfit._recovery.way import Evidence
from batchfit._recovery.work import CannotRecoverError, Context, Work
from batchfit._trainers.lightning import internals, step_internals, strategies
from batchfit._trainers.lightning.base import Trainer
from batchfit._trainers.lightning.logs import Logs

_STAGES = {"validation_step": "validation", "test_step": "test", "predict_step": "prediction"}


def recovers(trainer: Trainer, options: Options) -> bool:
    return options.recover and not (strategies.shards_the_model(trainer) or strategies.runs_on_xla(trainer))


class StepRecovery:
    """Puts the executor under each step of one call of the trainer, from when the model is wrapped until `close`.

    In a trial, `under_step` takes the executor's place.
    """

    def __init__(
        self,
        trainer: Trainer,
        options: Options,
        recoveries: list[Recovery],
        execution: Execution,
        rows_per_rank: int | None = None,
        under_step: Callable[[Any, Work], Any] | None = None,
    ) -> None:
        self.trainer, self._options, self._recoveries, self._execution = trainer, options, recoveries, execution
        self._rows_per_rank, self._under_step = rows_per_rank, under_step
        self._policy = Policy.RECOVERS if recovers(trainer, options) else Policy.RAISES
        unchanging = [trainer, *(optimizer.state for optimizer in trainer.optimizers)]
        self.tracked, self.logs = Tracked(trainer.strategy.model, unchanging, options.loss_reduction), Logs(trainer)
        #: The names under which the loss itself is logged.
        self.names_of_the_loss: set[str] | None = None
        #: One for each stage and loader, since a step may do something else for each.
        self._executors: dict[tuple[str, int], Executor] = {}
        evaluated = _STAGES if self._policy is Policy.RECOVERS else ()
        self._overrides = [
            *step_internals.around_training(trainer, self._train_automatically, self._train_manually),
            *(step_internals.around_step(trainer, name, functools.partial(self._evaluate, name)) for name in evaluated),
            *self.logs.overrides,
        ]

    def watch_weights(self) -> None:
        groups = (group for optimizer in self.trainer.optimizers for group in optimizer.param_groups)
        optimized = [weight for group in groups for weight in group["params"]]
        self.tracked.gradients.watch_only([*optimized, *self.trainer.lightning_module.parameters()])

    def close(self) -> None:
        for override in self._overrides:
            override.undo()
        self.tracked.close()

    def _run(self, stage: str, batch: Batch, work: Work, loader: int = 0) -> Any:
        self.logs.begin_batch()
        if self._under_step:
            return self._under_step(batch, work)
        if (stage, loader) not in self._executors:
            options, device = self._options, device_for(self.trainer.strategy.root_device, list)
            limit = None if internals.stage_of(self.trainer) == "fit" else options.memory_limit
            self._executors[stage, loader] = Executor(
                self._recoveries,
                options.split_batch,
                lambda: [device],
                stage,
                self._execution,
                limit,
                True,
                self._policy,
                cutter_for(options, stage, self._execution.longest),
            )
        try:
            return self._executors[stage, loader].run(batch, step_internals.batches_before(self.trainer), work)
        finally:
            self.logs.begin_batch()  # hooks may log under the same names

    def _train_automatically(self, closure: step_internals.Closure) -> Any:
        recipe = self._execution.recipe
        work = _Update(self, closure, self.trainer.accumulate_grad_batches / recipe.accumulation_steps if recipe else 1)
        if recipe:
            rows, around = rows_of(closure.batch), recipe.batch_size
            if self.trainer.accumulate_grad_batches > recipe.accumulation_steps and self._rows_per_rank:
                before = closure.index * recipe.accumulation_steps // self.trainer.accumulate_grad_batches * around
                around = max(rows, min(around, self._rows_per_rank - before))  # an epoch's last batch may be short
            elif self.trainer.accumulate_grad_batches < recipe.accumulation_steps:
                around = min(around, rows)
            work.recipe_rows = None if around == rows else around
        with torch.enable_grad():
            return self._run("training", closure.batch, work)

    def _train_manually(self, step: Callable[..., Any], batch: Batch, *arguments: Any) -> Any:
        return self._run("training", batch, _OwnUpdates(self, step, batch, arguments))

    def _evaluate(self, name: str, step: Callable[..., Any], batch: Batch, *arguments: Any) -> Any:
        if isinstance(batch, Iterator):  # the step draws its own batches
            return step(batch, *arguments)
        loader = arguments[-1] if step_internals.evaluates_several_loaders(self.trainer) else 0
        work = _Evaluation(self, step, batch, arguments)
        work.method = getattr(self.trainer.lightning_module, name)
        return self._run(_STAGES[name], batch, work, loader)


class _Logging(TorchWork):
    recovery: StepRecovery

    def notes(self) -> list[Any]:
        return [self.recovery.logs.held_now]

    def after_error(self, error: Exception) -> Context:
        self.recovery.logs.after_error()
        return super().after_error(error)

    def merged(self, parts: list[Part], results: list[Any], rules: Rules, known: dict[str, Any]) -> Any:
        self.recovery.logs.write(parts, [result["logs"] for result in results], rules, known)
        return rules.merged(parts, [result["output"] for result in results], ("output",))


class _Update(_Logging, GradientWork):
    """Automatic optimization. The parts' gradients are added up, and Lightning goes on with a stand-in for the loss."""

    def __init__(self, recovery: StepRecovery, closure: step_internals.Closure, factor: float) -> None:
        """`factor` undoes what Lightning divides by, where it accumulates over other batches than the recipe's."""
        self.recovery, self._closure, self._factor = recovery, closure, factor
        step = recovery.trainer.lightning_module.training_step
        GradientWork.__init__(
            self, recovery.tracked, closure.backward, functools.partial(closure.scaled, factor), None, [step]
        )

    def as_part(self, batch: Batch) -> Part:
        if (found := step_internals.batch_of_each_loader(self.recovery.trainer, batch)) is None:
            return Slice.of(batch)
        batches, put_together = found
        return Together(list(map(Slice.of, batches)), put_together)

    def whole(self) -> Any:
        self.begin()
        if self._factor == 1:
            return self._closure.whole(None)
        batch, rows = self._closure.batch, rows_of(self._closure.batch)
        with self.noting_lines():
            return self._closure.whole(lambda loss: self._factor * self.weighed(loss, batch, rows))

    def in_parts(self) -> Context:
        self._closure.zero_gradients()  # Lightning does so between the two passes
        return super().in_parts()

    def compares_numbers(self) -> bool:
        return self.is_checked

    def forward(self, batch: Batch) -> dict[str, Any]:
        with self.recovery.logs.held_back() as logged:
            output = self._closure.forward(batch)
        return {"output": {"loss": output} if isinstance(output, torch.Tensor) else output, "logs": logged}

    def outputs_in(self, results: dict[str, Any]) -> Any:
        names = _names_of_the_loss(results)
        output = {name: value for name, value in (results["output"] or {}).items() if name != "loss"}
        return {"output": output, "logs": {name: one for name, one in results["logs"].items() if name not in names}}

    def finish(self, parts: list[Part], results: list[Any], rules: Rules) -> Any:
        if self.total_loss is None:
            self.merged(parts, results, rules, {})
            return self._closure.end(None)
        if self.is_checked or self.recovery.names_of_the_loss is None:
            self.recovery.names_of_the_loss = set.intersection(*map(_names_of_the_loss, results))
        if self.recipe_rows:  # the loss is shown as Lightning would for the batch that it has drawn
            self.total_loss = rules.merged(parts, [result["output"]["loss"] for result in results], ("output", "loss"))
        output = self.merged(parts, results, rules, dict.fromkeys(self.recovery.names_of_the_loss, self.total_loss))
        return self._closure.end({**output, "loss": self.stand_in()})


def _names_of_the_loss(result: dict[str, Any]) -> set[str]:
    loss = result["output"] and result["output"]["loss"]
    values = {name: logged["value"] for name, logged in result["logs"].items() if torch.is_tensor(logged["value"])}
    is_loss = functools.partial(torch.allclose, rtol=1e-6, atol=0, equal_nan=True)
    return {name for name, value in values.items() if loss is not None and is_loss(value.float(), loss.float())}


class _Evaluation(_Logging):
    #: The module's own, which `step` calls.
    method: Any = None

    def __init__(
        self, recovery: StepRecovery, step: Callable[..., Any], batch: Batch, arguments: tuple[Any, ...]
    ) -> None:
        super().__init__(recovery.tracked)
        self.recovery, self._step, self._batch, self._arguments = recovery, step, batch, arguments

    def code_of_the_step(self) -> list[Any]:
        return [*super().code_of_the_step(), self.method]

    def whole(self) -> Any:
        self.begin()
        return self._step(self._batch, *self._arguments)

    def forward(self, batch: Batch) -> dict[str, Any]:
        with self.recovery.logs.held_back() as logged:
            return {"output": self._step(batch, *self._arguments), "logs": logged}

    def finish(self, parts: list[Part], results: list[Any], rules: Rules) -> Any:
        output = self.merged(parts, results, rules, {})
        self.tracked.peers.rejoin()
        return output


class _OwnUpdates(_Evaluation, TrainingWork):
    """Manual optimization. The step is never cut, so it keeps its number of updates."""

    makes_one_update = False
    clears_gradients = True

    def __init__(
        self, recovery: StepRecovery, step: Callable[..., Any], batch: Batch, arguments: tuple[Any, ...]
    ) -> None:
        super().__init__(recovery, step, batch, arguments)
        self.roots += [config.scheduler for config in recovery.trainer.lr_scheduler_configs]
        self._updates: list[Any] = []

    def evidence(self, batch: Part, rows: int) -> Evidence:
        return Evidence("the step makes its own updates")

    def whole(self) -> Any:
        with contextlib.ExitStack() as hooks:
            for optimizer in self.recovery.trainer.optimizers:
                hooks.enter_context(
                    optimizer.register_step_post_hook(lambda stepped, *_: self._updates.append(stepped))
                )
            return super().whole()

    def unobserved(self) -> Context:
        return step_internals.updates_held_back(self.recovery.trainer)

    def after_error(self, error: Exception) -> Context:
        step_internals.untoggle_optimizers(self.recovery.trainer.lightning_module)
        if self._updates or _is_from_an_optimizer(error):
            raise CannotRecoverError("The step had already begun an update. Use a smaller batch, or a larger margin.")
        if self.tracked.peers.are_waiting:
            raise CannotRecoverError("Under manual optimization, the other ranks may have gone on to an update.")
        return super().after_error(error)


def _is_from_an_optimizer(error: Exception) -> bool:
    """Whether the error came from an optimizer itself, and not from the closure that it calls."""
    owners = [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)]
    inner = [owner for owner in owners if isinstance(owner, torch.optim.Optimizer | torch.nn.Module | torch.Tensor)]
    return bool(inner) and isinstance(inner[-1], torch.optim.Optimizer)
