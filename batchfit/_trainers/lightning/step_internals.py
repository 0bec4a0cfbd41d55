"""The private parts of Lightning that lie around each step of a run."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils import _pytree

from batchfit._backends import registry
from batchfit._data.nodes import Batch
from batchfit._trainers.lightning.base import Trainer
from batchfit._trainers.lightning.internals import part, stage_of
from batchfit._trainers.overrides import Override


class Closure:
    """Forward pass, clearing of the gradients and backward pass, as automatic optimization makes them."""

    def __init__(
        self, trainer: Trainer, make: Callable[..., Any], arguments: Any, optimizer: torch.optim.Optimizer, index: int
    ) -> None:
        self._trainer, self._arguments, self._optimizer = trainer, arguments, optimizer
        self._make = functools.partial(make, arguments, optimizer, index)
        self.module, self.batch = trainer.lightning_module, arguments["batch"]
        self.index, self._has_zeroed = index, False

    def whole(self, weighed: Callable[[Any], float] | None) -> Any:
        """`weighed` gives the factor for the gradients of a loss. What the step returns stays as it is."""
        closure = self._make()
        if closure._zero_grad_fn:
            closure._zero_grad_fn = self.zero_gradients

        def weighed_forward() -> Any:
            output = self.forward(self.batch)
            result = self._result_of(output)
            if weighed and result.closure_loss is not None:
                factor = weighed(output if torch.is_tensor(output) else output["loss"])
                result.closure_loss = result.closure_loss * factor
            return result

        if weighed:
            closure._step_fn = weighed_forward
        return closure.closure()

    def _result_of(self, output: Any) -> Any:
        results = self._trainer.fit_loop.epoch_loop.automatic_optimization.output_result_cls
        return results.from_training_step_output(output, self._trainer.accumulate_grad_batches)

    def forward(self, batch: Batch) -> Any:
        arguments = collections.OrderedDict(self._arguments, batch=batch).values()
        return part(self._trainer, "trainer.call")._call_strategy_hook(self._trainer, "training_step", *arguments)

    def zero_gradients(self) -> None:
        """Zeroes the gradients once, however often the batch is run."""
        if not self._has_zeroed and (zero := self._make()._zero_grad_fn):  # None while it accumulates
            self._has_zeroed = True
            zero()

    def scaled(self, factor: float, loss: Any) -> Any:
        loss = loss if factor == 1 else loss * factor
        scaler, share = getattr(self._trainer.precision_plugin, "scaler", None), self._trainer.accumulate_grad_batches
        return loss / share if scaler is None else scaler.scale(loss / share)

    def backward(self, loss: Any) -> None:
        """Runs the backward pass without the hooks around it, which `end` calls once."""
        self._trainer.precision_plugin.backward(loss, self.module, self._optimizer)

    def end(self, output: Any) -> Any:
        """Goes on as if `training_step` had returned `output`."""
        closure = self._make()
        closure._step_fn = functools.partial(self._result_of, output)
        closure._zero_grad_fn = None
        return closure.closure()


def around_training(
    trainer: Trainer, automatic: Callable[[Closure], Any], manual: Callable[..., Any]
) -> list[Override]:
    def make_closure(make: Callable[..., Any], *arguments: Any) -> Any:
        closure = make(*arguments)
        closure.closure = lambda: automatic(Closure(trainer, make, *arguments))
        return closure

    def step(original: Callable[..., Any], *arguments: Any) -> Any:
        is_automatic = trainer.lightning_module.automatic_optimization
        return original(*arguments) if is_automatic else manual(original, *arguments)

    loop = trainer.fit_loop.epoch_loop.automatic_optimization
    return [Override(loop, "_make_closure", make_closure), around_step(trainer, "training_step", step)]


def around_step(trainer: Trainer, name: str, replacement: Callable[..., Any]) -> Override:
    return Override(trainer.strategy, name, replacement)


def around_logging(trainer: Trainer, replacement: Callable[..., None]) -> list[Override]:
    loops = (
        trainer.fit_loop.epoch_loop,
        trainer.fit_loop.epoch_loop.val_loop,
        trainer.validate_loop,
        trainer.test_loop,
    )
    return [Override(loop._results, "log", replacement) for loop in loops]


def batches_before(trainer: Trainer) -> int:
    if trainer.training:
        return trainer.fit_loop.epoch_loop.total_batch_idx
    return _evaluating_loop(trainer).batch_progress.current.completed


def evaluates_several_loaders(trainer: Trainer) -> bool:
    """A step's last argument is then the loader's index."""
    return _evaluating_loop(trainer).num_dataloaders > 1


def _evaluating_loop(trainer: Trainer) -> Any:
    return trainer.predict_loop if stage_of(trainer) == "predict" else trainer._evaluation_loop


def batch_of_each_loader(trainer: Trainer, batch: Batch) -> tuple[list[Any], Callable[[list[Any]], Any]] | None:
    """Each loader's batch, and how to put them together. None for one loader, or a layout that a hook changed."""
    structure = trainer.fit_loop._combined_loader._spec
    try:
        batches = structure.flatten_up_to(batch)
    except ValueError:
        return None
    present = [place for place, found in enumerate(batches) if found is not None]  # a loader may have run out

    def put_together(parts: list[Any]) -> Any:
        by_place = dict(zip(present, parts, strict=True))
        return _pytree.tree_unflatten([by_place.get(place) for place in range(len(batches))], structure)

    return ([batches[place] for place in present], put_together) if len(batches) > 1 else None


def untoggle_optimizers(module: torch.nn.Module) -> None:
    """A step that fails after `toggle_optimizer` would leave the other optimizers' weights frozen for good."""
    for weight, was_required in module._param_requires_grad_state.items():
        weight.requires_grad = was_required
    module._param_requires_grad_state = {}


@contextlib.contextmanager
def updates_held_back(trainer: Trainer) -> Iterator[None]:
    """Inside, a step under manual optimization runs its forward passes alone."""

    def step(_: Any, closure: Callable[[], Any] | None = None, **__: Any) -> Any:
        return closure and closure()

    with contextlib.ExitStack() as stack:
        stack.callback(untoggle_optimizers, trainer.lightning_module)
        stack.enter_context(Override(trainer.lightning_module, "manual_backward", lambda *_, **__: None))
        for optimizer in (*trainer.strategy._lightning_optimizers, *trainer.optimizers):
            stack.enter_context(Override(optimizer, "step", step))
        yield


def value_for_the_batch(logged: Any) -> Any:
    """What Lightning shows of a torchmetrics object at each step."""
    return logged._forward_cache if registry.is_instance(logged, "torchmetrics", "Metric") else None


def set_value_for_the_batch(metric: Any, value: Any) -> None:
    metric._forward_cache = value
