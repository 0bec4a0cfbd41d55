"""Runs Lightning's steps in parts when a batch runs out of memory."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from batchfit._backends.torch import tensors
from batchfit._backends.torch.devices import device_for
from batchfit._backends.torch.in_parts import GradientWork, TorchWork, Tracked
from batchfit._core.options import Options
from batchfit._core.recovery import Recovery
from batchfit._hosts.lightning import internals, step_internals
from batchfit._hosts.lightning.logs import Logs
from batchfit._recovery.merging import Rules
from batchfit._recovery.parts import Part, Slice, Together, splitter_for
from batchfit._recovery.rescue import Rescue
from batchfit._recovery.shortage import Splitting
from batchfit._recovery.work import CannotRecoverError, Work

_STAGES = {"validation_step": "validation", "test_step": "test", "predict_step": "prediction"}


class Net:
    """Under every step of one call of the trainer, from when the model is wrapped until `close`."""

    def __init__(self, trainer: Any, options: Options, recoveries: list[Recovery], splitting: Splitting) -> None:
        self._trainer, self._options, self._recoveries, self._splitting = trainer, options, recoveries, splitting
        self.tracked, self.logs = Tracked(trainer.strategy.model), Logs(trainer)
        #: By stage and loader, since a step may do something else for each.
        self._rescues: dict[tuple[str, int], Rescue] = {}
        self._overrides = [
            *step_internals.around_training(trainer, self._train_automatically, self._train_manually),
            *(step_internals.around_step(trainer, name, functools.partial(self._evaluate, name)) for name in _STAGES),
            *self.logs.overrides,
        ]

    def watch_weights(self) -> None:
        groups = (group for optimizer in self._trainer.optimizers for group in optimizer.param_groups)
        optimized = [weight for group in groups for weight in group["params"]]
        self.tracked.gradients.watch_only([*optimized, *self._trainer.lightning_module.parameters()])

    def close(self) -> None:
        for override in self._overrides:
            override.undo()
        self.tracked.close()

    def _run(self, stage: str, batch: Any, work: Work, loader: int = 0) -> Any:
        if (stage, loader) not in self._rescues:
            options, device = self._options, device_for(self._trainer.strategy.root_device, list)
            is_combined = stage == "training" and not options.split_batch
            splitter = self._of_all_loaders if is_combined else splitter_for(options.split_batch)
            limit = None if internals.stage_of(self._trainer) == "fit" else options.memory_limit
            rescue = Rescue(self._recoveries, splitter, lambda: [device], stage, self._splitting, limit)
            self._rescues[stage, loader] = rescue
        self.logs.begin_batch()
        return self._rescues[stage, loader].run(batch, step_internals.batches_before(self._trainer), work)

    def _of_all_loaders(self, batch: Any) -> Part:
        if (found := step_internals.batch_of_each_loader(self._trainer, batch)) is None:
            return Slice.of(batch)
        batches, put_together = found
        return Together(list(map(Slice.of, batches)), put_together)

    def _train_automatically(self, closure: step_internals.Closure) -> Any:
        with torch.enable_grad():
            return self._run("training", closure.batch, _Update(self, closure))

    def _train_manually(self, step: Callable[..., Any], batch: Any, *arguments: Any) -> Any:
        return self._run("training", batch, _OwnSteps(self, self._trainer.lightning_module, step, batch, arguments))

    def _evaluate(self, name: str, step: Callable[..., Any], batch: Any, *arguments: Any) -> Any:
        if isinstance(batch, Iterator):  # the step draws its own batches
            return step(batch, *arguments)
        work = _Evaluation(self, self._trainer.lightning_module, step, batch, arguments)
        loader = arguments[-1] if step_internals.evaluates_several_loaders(self._trainer) else 0
        return self._run(_STAGES[name], batch, work, loader)


def _merged(logs: Logs, parts: list[Part], results: list[Any], rules: Rules) -> Any:
    logs.write(parts, [result["logs"] for result in results], rules)
    return rules.merged(parts, [result["output"] for result in results], ("output",))


class _Update(GradientWork):
    """Automatic optimization. The parts' gradients are added up, and Lightning goes on with a stand-in for the loss."""

    def __init__(self, net: Net, closure: step_internals.Closure) -> None:
        super().__init__(net.tracked, closure.module, closure.backward, closure.scaled)
        self._logs, self._closure = net.logs, closure

    def whole(self) -> Any:
        self.begin()
        return self._closure.whole(after_forward=functools.partial(setattr, self, "has_run_forward", True))

    def in_parts(self) -> contextlib.AbstractContextManager[object]:
        if not self.has_run_forward:  # Lightning clears the gradients between the two passes
            self._closure.zero_gradients()
        return super().in_parts()

    def forward(self, batch: Any) -> dict[str, Any]:
        with self._logs.held_back() as logged:
            output = self._closure.forward(batch)
        return {"output": {"loss": output} if isinstance(output, torch.Tensor) else output, "logs": logged}

    def finish(self, parts: list[Part], results: list[Any], rules: Rules) -> Any:
        output = _merged(self._logs, parts, results, rules)
        return self._closure.end(output and {**output, "loss": self.stand_in(output["loss"])})


class _Evaluation(TorchWork):
    def __init__(self, net: Net, module: Any, step: Callable[..., Any], batch: Any, arguments: tuple[Any, ...]) -> None:
        super().__init__(net.tracked, module)
        self._logs, self._step, self._batch, self._arguments = net.logs, step, batch, arguments

    def whole(self) -> Any:
        self.begin()
        return self._step(self._batch, *self._arguments)

    def forward(self, batch: Any) -> dict[str, Any]:
        with self._logs.held_back() as logged:
            return {"output": self._step(batch, *self._arguments), "logs": logged}

    def finish(self, parts: list[Part], results: list[Any], rules: Rules) -> Any:
        output = _merged(self._logs, parts, results, rules)
        self.tracked.peers.rejoin()
        return output


class _OwnSteps(_Evaluation):
    """Manual optimization: the step makes its own updates, so each part is one more step."""

    makes_one_update = False

    def begin(self) -> None:
        super().begin()
        self._had_no_gradient = [weight for weight in self.tracked.gradients.weights if weight.grad is None]

    def in_parts(self) -> contextlib.AbstractContextManager[object]:
        if self.tracked.peers.are_waiting:
            raise CannotRecoverError("Under manual optimization this rank would make more updates than the others.")
        return super().in_parts()

    def forward(self, batch: Any) -> dict[str, Any]:
        return tensors.detached(super().forward(batch))

    def after_error(self, error: Exception) -> contextlib.AbstractContextManager[object]:
        step_internals.untoggle_optimizers(self._module)
        for weight in self._had_no_gradient:
            weight.grad = None
        self.tracked.gradients.finished.clear()
        return super().after_error(error)
