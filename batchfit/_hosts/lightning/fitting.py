"""Searches under a trainer, and makes its fit train at the answer."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable
from typing import Any

from batchfit._core.errors import InputError
from batchfit._core.options import Options
from batchfit._core.progress import Progress
from batchfit._core.result import Result
from batchfit._hosts.lightning import checkpoints, internals, length
from batchfit._hosts.lightning.checkpoints import CheckpointRecord
from batchfit._hosts.lightning.data import Loaders
from batchfit._hosts.lightning.live_rate import LiveRate
from batchfit._hosts.lightning.rates import Rates
from batchfit._hosts.lightning.workload import LightningWorkload
from batchfit._plan.rates import rate_change
from batchfit._search.sizing import find_sizes


class Plan:
    """A search's answer, and what applying it needs to know of the run as the user wrote it."""

    #: Set for the Tuner: between its search and the fit, the user may choose a rate.
    respects_later_rates = False

    def __init__(
        self,
        trainer: Any,
        workload: LightningWorkload,
        options: Options,
        progress: Progress,
        checkpoint: Any = None,
    ) -> None:
        """`checkpoint` is the one that the fit resumes from."""
        self._options, self._checkpoint = options, checkpoint
        run = workload.run
        self._resumed = earlier = (checkpoints.read(checkpoint) or workload.own) if checkpoint else None
        if earlier:
            base, factor = earlier.base_batch_size or earlier.effective_batch_size, earlier.lr_factor
            options = dataclasses.replace(
                options, base_batch_size=base, lr_scaling=lambda _: factor, max_lr_factor=None
            )
            workload.accumulates = (
                workload.can_accumulate and earlier.effective_batch_size > earlier.batch_size * run.devices
            )
        result = find_sizes(workload, options, progress, earlier)
        if result.accumulation_steps != run.accumulation and not workload.can_accumulate:
            raise InputError(
                f"An effective batch of {result.effective_batch_size:,} needs {result.accumulation_steps} accumulation "
                "steps here, and Lightning cannot add them under manual optimization or an accumulation scheduler. "
                f"Accumulate in your own step, at batch size {result.batch_size:,}."
            )
        self._train, self._val, self._attribute, self._run = (
            workload.train,
            workload.val,
            workload.attribute,
            run,
        )
        self.result: Result = result
        if workload.trains:
            self._rates = Rates(trainer, workload, options, earlier)
            self.result = self._rates.foreseen(trainer, result)

    def set_attribute(self) -> None:
        if value := self._train.attribute_value(self.result.batch_size):
            self._attribute.set(value)

    def follow_attribute(self) -> None:
        """A size that the user has set since the search stands, and the rate follows it."""
        result, options, value = self.result, self._options, self._attribute.value
        if value and (written := self._train.attribute_value(result.batch_size)) and value != written:
            size = max(1, result.batch_size * value // written)
            effective = size * self._run.devices * result.accumulation_steps
            change = rate_change(
                result.base_batch_size,
                effective,
                options.lr_scaling,
                self._run.optimizer,
                options.max_lr_factor,
            )
            self.result = dataclasses.replace(
                result,
                batch_size=size,
                effective_batch_size=effective,
                val_batch_size=result.val_batch_size and min(size, result.val_batch_size),
                lr_factor=change.factor,
            )

    def apply(
        self, trainer: Any, make_optimizers: Callable[[], None], until_teardown: contextlib.ExitStack
    ) -> tuple[CheckpointRecord, LiveRate]:
        result = self.result
        self.set_attribute()
        trainer.accumulate_grad_batches = result.accumulation_steps
        until_teardown.callback(self._train.resize(trainer, result.batch_size).undo)
        self._keep_counts(trainer, "limit_train_batches", self._train, result.batch_size, until_teardown)
        self._keep_counts(trainer, "val_check_interval", self._train, result.batch_size, until_teardown)
        self._keep_limits_valid(trainer, "limit_train_batches", self._train, result.batch_size)
        if self._val and result.val_batch_size and internals.DataSource(trainer, "validate").exists:
            size = min(result.val_batch_size, (self._val.drop_last and self._val.rows(1)) or result.val_batch_size)
            until_teardown.callback(self._val.resize(trainer, size).undo)
            self._keep_counts(trainer, "limit_val_batches", self._val, size, until_teardown)
            self._keep_limits_valid(trainer, "limit_val_batches", self._val, size)
        batches = length.batches_per_epoch(trainer, self._train, result.batch_size)
        if isinstance(trainer.val_check_interval, int) and trainer.check_val_every_n_epoch is not None:
            trainer.val_check_interval = int(min(trainer.val_check_interval, batches))
        if self._resumed and self._resumed.accumulation_steps != result.accumulation_steps:
            internals.recount_batches(self._checkpoint, result.accumulation_steps / self._resumed.accumulation_steps)
        self._checkpoint = None
        self.result, record, live_rate = self._rates.start(trainer, result, make_optimizers, self.respects_later_rates)
        return record, live_rate

    def _keep_counts(
        self, trainer: Any, name: str, loaders: Loaders, size: int, until_teardown: contextlib.ExitStack
    ) -> None:
        """The user's own recipe counts its own batches."""
        count = getattr(trainer, name)
        if self._options.effective_batch_size == "keep" and isinstance(count, int):
            setattr(trainer, name, math.ceil(count * loaders.own_size / size))
            until_teardown.callback(setattr, trainer, name, count)

    @staticmethod
    def _keep_limits_valid(trainer: Any, name: str, loaders: Loaders, size: int) -> None:
        """Lightning refuses a share that comes to less than one batch."""
        share = getattr(trainer, name)
        if isinstance(share, float) and 0 < share * min(loaders.batches(size)) < 1:
            setattr(trainer, name, 1)
