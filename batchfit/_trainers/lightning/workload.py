"""A LightningModule under a running trainer as a workload."""

import contextlib
import dataclasses
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch

from batchfit._backends import registry
from batchfit._backends.torch import averages, observing, optimizers, wrappers
from batchfit._backends.torch.anatomy import anatomy_of, settings_of
from batchfit._backends.torch.devices import device_for
from batchfit._backends.torch.inputs import layer_inputs_of
from batchfit._backends.torch.module import in_eval_mode
from batchfit._backends.torch.ranks import TorchRanks
from batchfit._core.errors import InputError
from batchfit._core.options import Options
from batchfit._core.progress import Progress
from batchfit._data.batches import SEVERAL_ROWS_FOR_EACH, CannotSplitError, rows_of
from batchfit._plan.run import Run, Sizes, StepFacts
from batchfit._recovery.execution import Execution
from batchfit._trainers import user_code
from batchfit._trainers.lightning import internals, length, preparing, strategies
from batchfit._trainers.lightning.attribute import Attribute
from batchfit._trainers.lightning.base import Callback, Trainer
from batchfit._trainers.lightning.data import Loaders, has_loaders, limited
from batchfit._trainers.lightning.recovery import StepRecovery
from batchfit._trainers.lightning.schedules import Schedules, is_stepped_by_the_module
from batchfit._trial.device import Step
from batchfit._trial.observation import Call, StepSeen
from batchfit._trial.snapshot import Snapshot
from batchfit._trial.workload import Anatomy, LayerInputs, Workload


def _counted(batches: list[float]) -> Hashable:
    return None if math.inf in batches else tuple(batches)


def _facts_from_the_code(trainer: Trainer) -> StepFacts:
    kinds = internals.part(trainer, "callbacks")
    for callback in trainer.callbacks:
        if isinstance(callback, kinds.StochasticWeightAveraging | kinds.LearningRateFinder):
            return StepFacts(f"{type(callback).__name__} sets a learning rate of its own, which would not be scaled")
    if trainer.reload_dataloaders_every_n_epochs:
        return StepFacts("the loaders are made anew during the run, and may have other sizes then")
    return user_code.facts_from([trainer.lightning_module, *trainer.callbacks])


class LightningWorkload(Workload):
    def __init__(
        self, trainer: Trainer, options: Options, progress: Progress, sample: Any, attribute: str = "batch_size"
    ) -> None:
        self._trainer, self._module = trainer, trainer.lightning_module
        self._stage = internals.stage_of(trainer)
        self.trains = self._stage == "fit"
        self.attribute = Attribute(trainer, attribute)
        self._hears_callbacks = False
        self._callbacks_lack_setup = any(map(internals.is_muted, trainer.callbacks))
        # Our own callback holds the checkpoint that a fit resumes from, which is no part of a step's memory.
        self._callbacks = [callback for callback in trainer.callbacks if not isinstance(callback, Callback)]
        self._preparing: list[Any] = []
        self.ranks = TorchRanks([trainer.strategy.model], strategies.data_parallel_ranks(trainer))
        self.device = device_for(trainer.strategy.root_device, self._on_device)
        with self.ranks.together():
            self.run = self._read_data(options, progress, sample)
        self.can_accumulate = self._module.automatic_optimization
        self.can_split = options.recover and self.trains and not strategies.shards_the_model(trainer)
        self.can_recompute = self.has_executor = self.trains
        self.outlives_errors = self.can_split and self.can_accumulate and self.ranks.data_parallel == 1
        self.model = self._module
        self.model_settings = settings_of(self._module, but_for=self.attribute.name)
        self.accumulates, self._options = self.run.accumulation > 1, options
        self.schedules = Schedules(self.train, self.attribute)

    def _on_device(self) -> list[object]:
        return [self._module, *self._trainer.optimizers, *self._callbacks, *self._preparing]

    def _read_data(self, options: Options, progress: Progress, sample: Any) -> Run:
        trainer, devices = self._trainer, self.ranks.data_parallel
        if not internals.DataSource(trainer, self._stage).exists:
            raise InputError(
                "There is no data. Pass a loader or a datamodule, or give the module its dataloader hooks."
            )
        self.train = Loaders(trainer, self._stage, self.attribute, progress, sample)
        named, self.attribute = self.attribute, self.train.attribute
        self.val: Loaders | None = None
        data, limit = self.train.as_data(devices), trainer.limit_train_batches
        if data.rows and isinstance(limit, float) and self.trains:
            data = dataclasses.replace(data, rows=max(1, int(data.rows * limit)))
        if trainer.max_steps != -1 or not isinstance(limit, float):  # then the counted rows may never be reached
            data = dataclasses.replace(data, rows_at_least=None)
        if options.effective_batch_size == "keep" and isinstance(limit, int):
            self.train.row_limit = limit * self.train.user_size
        run = Run(data, devices=devices, accumulation=trainer.accumulate_grad_batches if self.trains else 1)
        self.user_sizes = run.sizes_at(self.train.user_size, run.accumulation)
        if not self.trains:
            return run
        run = dataclasses.replace(run, step=_facts_from_the_code(trainer))
        run = dataclasses.replace(run, length=length.length_of(trainer, self.train, self.user_sizes))
        validates = trainer.limit_val_batches and internals.is_overridden("validation_step", self._module)
        if not (validates and (source := internals.DataSource(trainer, "validate")).exists):
            return run
        with registry.random_state_kept(source.owner):
            if not has_loaders(source.load()):
                return run
        self.val = val = Loaders(trainer, "validate", named if named.value else self.attribute, progress)
        user_batches = max(val.batches(val.user_size))
        if (allowed := limited(user_batches, trainer.limit_val_batches)) < user_batches:
            val.row_limit = int(allowed) * val.user_size
        validation = val.as_data(devices)
        if val.row_limit:
            validation = dataclasses.replace(validation, rows=val.row_limit * devices)
        shares_attribute = val.follows_attribute and val.attribute.name == self.attribute.name
        is_one_size = shares_attribute and val.user_size == self.train.user_size
        return dataclasses.replace(run, validation=validation, one_size_for_both=is_one_size)

    @property
    def rows_per_rank(self) -> int | None:
        """One rank's rows in an epoch, where a fit goes through all of them."""
        limit, rows = self._trainer.limit_train_batches, self.train.rows(1)
        if self.train.row_limit:
            return min(self.train.row_limit, rows or self.train.row_limit)
        return rows if limit == 1.0 and isinstance(limit, float) else None

    def why_not_regrouped(self, recipe: Sizes, size: int) -> str | None:
        if not self._module.automatic_optimization or length.schedules_accumulation(self._trainer):
            return "the run does its own accumulation"
        try:
            if rows_of(self.run.data.batch(size)) != size and not self.run.data.fixed:
                return SEVERAL_ROWS_FOR_EACH
        except CannotSplitError as reason:
            return str(reason)
        is_last_unknown = size < recipe.batch_size == self.user_sizes.batch_size and not self.rows_per_rank
        return "the rows of an epoch's last batch are not known beforehand" if is_last_unknown else None

    def batches_per_epoch(self, sizes: Sizes) -> Hashable:
        trainer = self._trainer
        if not self.trains:
            return _counted(self.train.batches(sizes.batch_size))
        in_the_run = math.inf if trainer.max_steps == -1 else trainer.max_steps * sizes.accumulation_steps
        return _counted([min(length.batches_per_epoch(trainer, self.train, sizes.batch_size), in_the_run)])

    def val_batches(self, size: int) -> Hashable:
        assert self.val
        if self.val.row_limit:
            return math.ceil(self.val.row_limit / size)
        return _counted([limited(batches, self._trainer.limit_val_batches) for batches in self.val.batches(size)])

    @contextlib.contextmanager
    def staged(self) -> Iterator[None]:
        with self.attribute.at(self.attribute.value), internals.unobserved(self._trainer):
            heard = filter(preparing.may_prepare, self._trainer.callbacks if self._hears_callbacks else ())
            self._preparing = list(heard)
            try:
                yield
            finally:
                self._preparing = []

    def prepare_further(self) -> bool:
        can_help = self.trains and not self._hears_callbacks and any(map(preparing.may_prepare, self._callbacks))
        self._hears_callbacks = True
        return can_help

    def save(self) -> Snapshot:
        self._snapshot = Snapshot(registry.savers(), for_trials=True)
        self._snapshot.skip(self._trainer.datamodule)
        for root in (self._module, *self._preparing, *internals.machinery(self._trainer)):
            self._snapshot.add(root, is_root=True)
        return self._snapshot

    def ready(self) -> None:
        self._steps = internals.Steps(self._trainer)
        stage, evaluated = ("validate", self.val) if self.trains else (self._stage, self.train)
        if evaluated:
            self._steps.announce(stage, evaluated.loaded, evaluated.batches(evaluated.user_size))
        if not self.trains:
            return
        trainer, train = self._trainer, self.train
        batches = length.batches_per_epoch(trainer, train, train.user_size)
        with self.ranks.alone(), self.attribute.at(self.attribute.users_value):
            self._steps.make_optimizers(train.loaded, batches, self.accumulates and self._module.automatic_optimization)
            schedulers = self.schedules.note_built(trainer)
            for built in (*trainer.optimizers, *schedulers):  # they may be the user's, and outlive the search
                self._snapshot.add(built)
            first, *others = (optimizers.facts(optimizer, schedulers) for optimizer in trainer.optimizers)
            if scaler := getattr(trainer.precision_plugin, "scaler", None):
                optimizers.reset_loss_scale(scaler)
            self._module.zero_grad()
            self._rehearse_start()
        found = averages.moving_averages(self._module, [*self._callbacks, *self._preparing, *trainer.optimizers])
        optimizer = dataclasses.replace(first, others=tuple(others))
        self.run = dataclasses.replace(self.run, optimizer=optimizer, averages=found)

    def _call_callbacks(self, hook: str, *arguments: Any) -> None:
        preparing.call(self._preparing, hook, self._trainer, self._module, *arguments)

    def _rehearse_start(self) -> None:
        if self._callbacks_lack_setup:
            self._call_callbacks("setup", "fit")
        for hook in preparing.START_HOOKS:
            self._call_callbacks(hook)
            self._steps.hook_if_it_can_run(hook)

    def train_step(self, size: int, draw: int) -> Step:
        if not self.trains:
            self.start_validation(size)
            return self._evaluation(self._stage, self.train, size, draw)
        batch = self.run.data.batch(size, draw)

        def step() -> None:
            with (
                self.ranks.alone(),
                self.attribute.at(self.train.attribute_value(size)),
                torch.enable_grad(),
                optimizers.ensuring_state(self._trainer.optimizers),
                self._under_the_executor(),
            ):
                self._call_callbacks("on_train_batch_start", batch, 0)
                self._steps.train(batch)

        return step

    def _under_the_executor(self) -> contextlib.AbstractContextManager[object]:
        if self.under_step is None:
            return contextlib.nullcontext()
        recovery = StepRecovery(self._trainer, self._options, [], Execution(), under_step=self.under_step)
        recovery.watch_weights()
        return contextlib.closing(recovery)

    def note_calls(self, size: int, calls: list[Call]) -> None:
        observing.note_calls(self.train_step(size, 0), self.anatomy().layers, calls)

    def scaled_optimizers(self) -> Sequence[Any]:
        return list(map(wrappers.bare, self._trainer.optimizers)) if self.trains else []

    def step_seen(self, size: int, draw: int) -> StepSeen:
        trainer = self._trainer
        step = self.train_step(size, draw)

        def from_the_start() -> None:
            with self.ranks.alone():
                self._steps.hook_if_it_can_run("on_train_epoch_start")
            step()

        seen = observing.step_seen(from_the_start, trainer.optimizers)
        # A scheduler that the module steps assigns rates too, and those are scaled.
        seen.assigns_rate &= not is_stepped_by_the_module(trainer)
        return seen

    def layer_inputs(self, sizes: Sequence[int], draw: int) -> list[LayerInputs]:
        return [layer_inputs_of(self._module, self.train_step(size, draw)) for size in sizes[:2]]

    def start_validation(self, size: int) -> None:
        if self._stage not in ("fit", "validate"):
            return
        with self._evaluating(self.val or self.train, size):
            for hook in ("on_validation_start", "on_validation_epoch_start"):
                self._steps.hook_if_it_can_run(hook)

    def val_step(self, size: int, draw: int) -> Step:
        assert self.val
        return self._evaluation("validate", self.val, size, draw)

    def val_step_with_hook(self, size: int, draw: int) -> Step:
        assert self.val
        return self._evaluation("validate", self.val, size, draw, with_hook=True)

    @contextlib.contextmanager
    def _evaluating(self, loaders: Loaders, size: int) -> Iterator[None]:
        is_trainings = loaders is self.val and loaders.attribute.name == self.attribute.name
        value = None if is_trainings and not self.run.one_size_for_both else loaders.attribute_value(size)
        with self.ranks.alone(), loaders.attribute.at(value), in_eval_mode(self._module), torch.no_grad():
            yield

    def _evaluation(self, stage: str, loaders: Loaders, size: int, draw: int, with_hook: bool = False) -> Step:
        def step() -> None:
            with self._evaluating(loaders, size):
                for index, batch in enumerate(parts):
                    self._steps.evaluate(stage, batch, index if len(parts) > 1 else None, with_hook)

        parts = loaders.parts(size, draw)
        return step

    def memory_settings(self) -> object:
        return self._stage, str(self._trainer.precision), type(self._trainer.strategy).__name__

    def anatomy(self) -> Anatomy:
        return anatomy_of([self._module, *self._trainer.optimizers])
