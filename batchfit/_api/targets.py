"""Turns the arguments of a call into a workload, and refuses those that its target has no use for."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sized
from typing import Any, TypeVar

from batchfit._api import known
from batchfit._api.step import StepWorkload, as_state
from batchfit._core.errors import InputError, warn
from batchfit._core.options import Options
from batchfit._core.progress import Progress
from batchfit._data import batches
from batchfit._trial.workload import Run, Workload

Value = TypeVar("Value")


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

    def allow(self, what: str, *names: str) -> None:
        for field in dataclasses.fields(self)[1:]:
            if field.name not in names and getattr(self, field.name) is not None:
                raise InputError(f"{field.name}= has no meaning for {what}, which takes {', '.join(names)}. Remove it.")

    def need_rows(self, what: str) -> None:
        if self.data is None and self.sample is None:
            raise InputError(f"To build batches for {what}, pass data= (the training set) or sample= (one batch).")


def with_workload(inputs: Inputs, options: Options, progress: Progress, work: Callable[[Workload], Value]) -> Value:
    """A callback, not a return value: a LightningModule is only a workload while its trainer runs."""
    target = inputs.target

    def use(workload: Workload) -> Value:
        if inputs.sample is not None:
            workload.run.sample_rows = batches.rows_in(batches.as_arrays(inputs.sample, "sample"))
        return work(workload)

    if any(known.is_instance(target, name, "LightningModule") for name in ("lightning.pytorch", "pytorch_lightning")):
        from batchfit._hosts.lightning.standalone import with_module

        inputs.allow("a LightningModule", "data", "sample", "val_data", "trainer")
        return with_module(target, inputs.trainer, inputs.data, inputs.val_data, inputs.sample, options, progress, use)
    if known.is_instance(target, "keras", "Model"):
        from batchfit._backends.keras.workload import for_call

        inputs.allow("a Keras model", "data", "sample", "val_data")
        inputs.need_rows("a Keras model")
        return use(for_call(target, inputs.data, inputs.sample, inputs.val_data, options, progress))
    if known.is_instance(target, "torch.nn", "Module"):
        return use(_module(inputs, options, progress))
    if callable(target) and not isinstance(target, type):
        return use(_step(inputs, options))
    raise InputError(
        f"The target is {target!r:.80}, which cannot be run. Pass a function step(batch_size), a torch.nn.Module, "
        "a compiled keras.Model or a LightningModule."
    )


def _module(inputs: Inputs, options: Options, progress: Progress) -> Workload:
    from batchfit._backends.torch import batches as sources
    from batchfit._backends.torch.module import ModuleWorkload, Recipe

    names = ("data", "sample", "val_data", "optimizer", "loss_fn", "compute_loss", "autocast", "state")
    inputs.allow("a torch module", *names)
    inputs.need_rows("a torch module")
    accumulates = isinstance(options.effective_batch_size, int)
    recipe = Recipe(
        inputs.optimizer, inputs.loss_fn, inputs.compute_loss, inputs.autocast, options.training, accumulates
    )
    recipe.check(inputs.target)
    if inputs.data is None:
        train = sources.from_sample(inputs.sample)
    else:
        train = sources.from_data(inputs.data, "training", progress, inputs.sample)
    val = None if inputs.val_data is None else sources.from_data(inputs.val_data, "validation", progress)
    savers = [each.saver for each in known.frameworks()]
    return ModuleWorkload(inputs.target, recipe, train, val, savers, as_state(inputs.state or ()))


def _step(inputs: Inputs, options: Options) -> Workload:
    inputs.allow("a step function", "data", "optimizer", "state")
    state = [] if inputs.state is None else as_state(inputs.state)
    workload = StepWorkload(inputs.target, state, inputs.optimizer, _run_of(inputs.data), options.training)
    if inputs.state is None and options.training:
        warn(
            "No state= was given, so the updates that the trials make will stay. "
            "Pass state=[model, optimizer, ...] to have them undone, or state=() to silence this."
        )
    return workload


def _run_of(data: Any) -> Run:
    """A step function builds its own batches, so of its data only the length and the batch size count."""
    if data is None:
        return Run()
    if known.is_instance(data, "torch.utils.data", "DataLoader"):
        from batchfit._backends.torch import loaders

        return Run(loaders.row_count(data), loaders.batch_size_of(data), drop_last=loaders.drops_last(data))
    if hasattr(data, "element_spec"):
        from batchfit._backends.tensorflow.pipelines import Pipeline

        pipeline = Pipeline(data)
        return Run(pipeline.rows, pipeline.batch_size, drop_last=pipeline.drops_remainder)
    if isinstance(data, tuple | dict) or (isinstance(data, list) and batches.is_list_of_columns(data)):
        return Run(batches.count_rows(batches.as_arrays(data, "data"), "data"))
    if isinstance(data, Sized) and len(data) and not hasattr(data, "num_batches"):
        return Run(len(data))
    raise InputError(f"The rows of data ({type(data).__name__}) cannot be counted. Pass max_batch_size= instead.")
