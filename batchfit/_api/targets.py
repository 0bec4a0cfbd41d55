"""Turns the arguments of a call into a workload, and refuses those that its target has no use for."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

from batchfit._api.shards import of_all_ranks
from batchfit._api.step import StepWorkload
from batchfit._backends import private_names, registry
from batchfit._core.errors import InputError, warn
from batchfit._core.options import Options, as_state
from batchfit._core.progress import Progress
from batchfit._data.data import Data
from batchfit._plan.run import Run
from batchfit._trial.ranks import Needs, Ranks
from batchfit._trial.workload import Workload

Value = TypeVar("Value")
_LIGHTNING_PACKAGES = ("lightning.pytorch", "pytorch_lightning")


@dataclasses.dataclass(frozen=True)
class Inputs:
    target: Any
    data: Any
    sample: Any
    val_data: Any
    optimizer: Any
    loss_fn: Any
    compute_loss: Any
    autocast: Any
    state: Any
    trainer: Any

    @property
    def is_a_trainer(self) -> bool:
        return registry.is_instance(self.target, "transformers.trainer", "Trainer")

    def ranks(self, needs: Needs) -> Ranks:
        if self.is_a_trainer:  # its workload has the ranks that meet
            ranks = Ranks()
            ranks.is_first = self.target.is_world_process_zero()
            return ranks
        state = [self.target, self.optimizer, *(() if self.state is None else as_state(self.state))]
        return next(filter(None, (framework.ranks(state, needs) for framework in registry.loaded())), Ranks())

    def allow(self, what: str, *names: str) -> None:
        for field in dataclasses.fields(self)[1:]:
            if field.name not in names and getattr(self, field.name) is not None:
                raise InputError(f"{field.name}= has no meaning for {what}, which takes {', '.join(names)}. Remove it.")

    def need_rows(self, what: str) -> None:
        if self.data is None and self.sample is None:
            raise InputError(f"To build batches for {what}, pass data= (the training set) or sample= (one batch).")


def with_workload(
    inputs: Inputs, ranks: Ranks, options: Options, progress: Progress, work: Callable[[Workload], Value]
) -> Value:
    """A callback, not a return value: a LightningModule is only a workload while its trainer runs."""
    target = inputs.target
    registry.refuse_keras_2(target)
    private_names.require("torch", "accelerate", "tensorflow")
    if any(registry.is_instance(target, package, "LightningModule") for package in _LIGHTNING_PACKAGES):
        from batchfit._trainers.lightning.standalone import with_module

        inputs.allow("a LightningModule", "data", "sample", "val_data", "state", "trainer")
        return with_module(target, inputs.trainer, inputs.data, inputs.val_data, inputs.sample, options, progress, work)
    if inputs.is_a_trainer:
        from batchfit._trainers.transformers.workload import for_call as for_trainer

        inputs.allow("a Trainer", "sample", "state")
        with registry.random_state_kept():
            return work(for_trainer(target, options, progress, inputs.sample))
    if registry.is_instance(target, "keras", "Model"):
        from batchfit._backends.keras.workload import for_call

        private_names.require("keras")
        inputs.allow("a Keras model", "data", "sample", "val_data", "state")
        inputs.need_rows("a Keras model")
        return work(for_call(target, inputs.data, inputs.sample, inputs.val_data, options, progress))
    if registry.is_instance(target, "torch.nn", "Module"):
        with ranks.together():
            workload = _module(inputs, ranks, options, progress)
        return work(workload)
    if callable(target) and not isinstance(target, type):
        with ranks.together():
            workload = _step(inputs, ranks, options)
        return work(workload)
    raise InputError(
        f"The target is {target!r:.80}, which cannot be run. Pass a function step(batch_size), a torch.nn.Module, "
        "a compiled keras.Model, a LightningModule or a transformers.Trainer."
    )


def _module(inputs: Inputs, ranks: Ranks, options: Options, progress: Progress) -> Workload:
    from batchfit._backends.torch.data import for_call
    from batchfit._backends.torch.module import ModuleWorkload, Recipe
    from batchfit._backends.torch.sharding import reshard

    names = ("data", "sample", "val_data", "optimizer", "loss_fn", "compute_loss", "autocast", "state")
    inputs.allow("a torch module", *names)
    inputs.need_rows("a torch module")
    recipe = Recipe(inputs.optimizer, inputs.loss_fn, inputs.compute_loss, inputs.autocast, options.training)
    reshard(inputs.target.modules())
    recipe.check(inputs.target)
    train = of_all_ranks(for_call(inputs.data, "training", progress, inputs.sample), inputs.data, ranks)
    val = Data() if inputs.val_data is None else for_call(inputs.val_data, "validation", progress)
    val = of_all_ranks(val, inputs.val_data, ranks)  # on every rank, though only one may validate
    run = Run(train, None if inputs.val_data is None else val, ranks.data_parallel)
    return ModuleWorkload(inputs.target, recipe, run, as_state(inputs.state or ()), ranks)


def _step(inputs: Inputs, ranks: Ranks, options: Options) -> Workload:
    inputs.allow("a step function", "data", "optimizer", "state")
    state = [] if inputs.state is None else as_state(inputs.state)
    # A step function builds its own batches, so of its data only the length and the batch size count.
    data = registry.data_of(inputs.data)
    data = Data(data.rows, data.batch_size, data.drop_last)
    if inputs.data is not None and not (data.rows or data.batch_size):
        kind = type(inputs.data).__name__
        raise InputError(f"The rows of data ({kind}) cannot be counted. Pass max_batch_size= instead.")
    data = of_all_ranks(data, inputs.data, ranks)
    workload = StepWorkload(inputs.target, state, inputs.optimizer, data, options.training, ranks)
    if inputs.state is None and options.training:
        warn(
            "No state= was given, so the updates that the trials make will stay. "
            "Pass state=[model, optimizer, ...] to have them undone, or state=() to silence this."
        )
    return workload
