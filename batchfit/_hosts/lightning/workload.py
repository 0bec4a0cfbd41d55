"""A LightningModule under a running trainer as a workload."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch

from batchfit._backends import registry
from batchfit._backends.torch import anatomy, averages, optimizers
from batchfit._backends.torch.devices import device_for
from batchfit._backends.torch.module import in_eval_mode
from batchfit._backends.torch.state import reachable, storage_bytes
from batchfit._core.errors import InputError
from batchfit._core.options import Options
from batchfit._core.progress import Progress
from batchfit._core.units import format_bytes
from batchfit._hosts.lightning import holders, internals, length, ranks
from batchfit._hosts.lightning.data import Attribute, Loaders
from batchfit._hosts.lightning.schedules import Schedules
from batchfit._plan.record import Record
from batchfit._search.sizing import together
from batchfit._trial import host_memory
from batchfit._trial.frames import Layers
from batchfit._trial.snapshot import Snapshot
from batchfit._trial.workload import Run, Step, Weight, Workload


class LightningWorkload(Workload):
    def __init__(
        self, trainer: Any, options: Options, progress: Progress, sample: Any, attribute: str = "batch_size"
    ) -> None:
        self._trainer, self._module = trainer, trainer.lightning_module
        self._stage = internals.stage_of(trainer)
        self.trains = self._stage == "fit"
        self.attribute = Attribute(trainer, attribute)
        self.accumulates = self._module.automatic_optimization and (
            trainer.accumulate_grad_batches > 1 or isinstance(options.effective_batch_size, int)
        )
        self._holders = [each for each in trainer.callbacks if self.trains and holders.takes_part(each)]
        self._callbacks, self._ballast = list(trainer.callbacks), list[Any]()
        self._solitude = ranks.Solitude()
        self.device = device_for(trainer.strategy.root_device, self._on_device)
        self.run = together(self, lambda: self._read_data(options, progress, sample))
        self.schedules = Schedules(self.train, self.attribute)

    def _on_device(self) -> list[object]:
        return [self._module, *self._trainer.optimizers, *self._callbacks, self._ballast]

    def _read_data(self, options: Options, progress: Progress, sample: Any) -> Run:
        trainer, devices = self._trainer, self._trainer.world_size
        if not internals.DataSource(trainer, self._stage).exists:
            raise InputError(
                "There is no data. Pass a loader or a datamodule, or give the module its dataloader hooks."
            )
        self.train = Loaders(trainer, self._stage, self.attribute, progress, sample)
        self.train.require_attribute_to_work()
        self.train.require_resizable()
        self.val: Loaders | None = None
        run = Run(
            rows=self.train.rows(devices),
            batch_size=self.train.own_size,
            devices=devices,
            accumulation=trainer.accumulate_grad_batches if self.trains else 1,
            drop_last=self.train.drop_last,
            notes=list(self.train.notes),
        )
        if run.rows and isinstance(trainer.limit_train_batches, float) and self.trains:
            run.rows = max(1, int(run.rows * trainer.limit_train_batches))
        if self.train.rows_at_least and trainer.max_steps == -1 and isinstance(trainer.limit_train_batches, float):
            run.rows_at_least = self.train.rows_at_least * devices
        if options.effective_batch_size == "keep" and isinstance(trainer.limit_train_batches, int):
            self.train.row_limit = trainer.limit_train_batches * self.train.own_size
        self.own = Record(self.train.own_size, self.train.own_size * devices * run.accumulation, run.accumulation)
        if self.trains:
            run.length = length.length_of(trainer, self.train, self.own)
        validates = trainer.limit_val_batches and internals.is_overridden("validation_step", self._module)
        if self.trains and validates and internals.DataSource(trainer, "validate").exists:
            self.val = val = Loaders(trainer, "validate", self.attribute, progress)
            run.validates, run.val_rows, run.val_batch_size = True, val.rows(devices), val.own_size
            run.one_size_for_both = val.follows_attribute and val.own_size == self.train.own_size
            run.notes += val.notes
            try:
                val.require_resizable()
            except InputError:
                run.val_size_is_chosen = True
        return run

    @property
    def can_accumulate(self) -> bool:
        return self._module.automatic_optimization and not length.schedules_accumulation(self._trainer)

    def expect_accumulation(self) -> bool:
        was_expected, self.accumulates = self.accumulates, self.accumulates or self.can_accumulate
        return self.accumulates != was_expected

    def gather(self, value: Any) -> list[Any]:
        return ranks.gather(value)

    @contextlib.contextmanager
    def staged(self) -> Iterator[None]:
        with (
            self._solitude,
            host_memory.shared_by(self._trainer.num_devices),
            self.attribute.at(self.attribute.value),
            internals.unobserved(self._trainer),
        ):
            try:
                yield
            finally:
                self._ballast.clear()

    def save(self) -> Snapshot:
        self._snapshot = Snapshot(registry.savers(), for_trials=True)
        self._snapshot.skip(self._trainer.datamodule)
        for root in (self._module, *self._holders, *internals.machinery(self._trainer)):
            self._snapshot.add(root, is_root=True)
        return self._snapshot

    def ready(self) -> None:
        self._steps = internals.Steps(self._trainer)
        stage, evaluated = ("validate", self.val) if self.trains else (self._stage, self.train)
        if evaluated:
            self._steps.announce(stage, evaluated.loaded, evaluated.batches(evaluated.own_size))
        if not self.trains:
            return
        trainer, train = self._trainer, self.train
        batches = length.batches_per_epoch(trainer, train, train.own_size)
        with self._solitude.alone(), self.attribute.at(self.attribute.users_value):
            self._steps.make_optimizers(train.loaded, batches, self.accumulates)
            schedulers = self.schedules.note_built(trainer)
            for each in (*trainer.optimizers, *schedulers):  # they may be the user's, and outlive the search
                self._snapshot.add(each)
            first, *others = (optimizers.facts(each, schedulers) for each in trainer.optimizers)
            self.run.optimizer = dataclasses.replace(first, others=tuple(others))
            if scaler := getattr(trainer.precision_plugin, "scaler", None):
                optimizers.calm(scaler)
            self._module.zero_grad()
            self._rehearse_start()
        self.run.averages = averages.moving_averages(self._module, [*self._callbacks, *trainer.optimizers])

    def _call_holders(self, hook: str, *arguments: Any) -> None:
        for callback in self._holders:
            if holders.is_needed(callback, hook):
                getattr(callback, hook)(self._trainer, self._module, *arguments)

    def _rehearse_start(self) -> None:
        for hook in holders.START_HOOKS:
            self._call_holders(hook)
            if holders.prepares_the_step(self._module, hook):
                self._steps.hook(hook)
        self._ballast.clear()
        weights = list(self._module.parameters())
        nbytes, own = storage_bytes(weights), {id(each) for each in reachable([self._module])}
        for callback in filter(holders.copies_weights, self._holders):
            held = (each for each in reachable([callback]) if id(each) not in own)
            if storage_bytes(held, self.device.device) < nbytes / 2:  # type: ignore[attr-defined]
                self._ballast += [torch.zeros_like(each) for each in weights]
                note = f"{format_bytes(nbytes)} is left free for {type(callback).__name__} to copy the weights"
                self.run.notes += [note] * (note not in self.run.notes)

    def train_step(self, size: int) -> Step:
        if not self.trains:
            return self._evaluation(self._stage, self.train, size, self.train.attribute_value(size))
        batch = self.train.batch(size)

        def step() -> None:
            with (
                self._solitude.alone(),
                self.attribute.at(self.train.attribute_value(size)),
                torch.enable_grad(),
                optimizers.ensuring_state(self._trainer.optimizers),
            ):
                self._call_holders("on_train_batch_start", batch, 0)
                self._steps.train(batch)

        return step

    def val_step(self, size: int) -> Step:
        assert self.val
        return self._evaluation("validate", self.val, size, size if self.run.one_size_for_both else None)

    def _evaluation(self, stage: str, loaders: Loaders, size: int, attribute: int | None) -> Step:
        def step() -> None:
            with (
                self._solitude.alone(),
                self.attribute.at(attribute),
                in_eval_mode(self._module),
                torch.no_grad(),
            ):
                for hook in ("on_validation_start", "on_validation_epoch_start") if stage == "validate" else ():
                    if holders.prepares_the_step(self._module, hook):
                        self._steps.hook(hook)
                for index, batch in enumerate(parts):
                    self._steps.evaluate(stage, batch, index if len(parts) > 1 else None)

        parts = loaders.parts(size)
        return step

    def weights(self) -> list[Weight]:
        return anatomy.weights([self._module])

    def layers(self) -> Layers:
        return anatomy.layers([self._module])

    def optimizer_bytes(self) -> int | None:
        return optimizers.state_bytes(self._trainer.optimizers)
