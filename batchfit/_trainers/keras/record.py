"""The record of a search in a saved Keras model.

It travels at the end of the optimizer's name, the one part of a `.keras` file that takes free text and still
loads without batchfit. `BackupAndRestore` saves no names, so a file in its folder holds the same text.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras

from batchfit._backends.keras import internals
from batchfit._core.errors import check_format
from batchfit._plan.plan import Plan, WarmUp

_VERSION = 1
_MARK = re.compile(r"\.batchfit(\d+)_(.*)$")
_FIELDS = re.compile(r"b(\d+)_e(\d+)_a(\d+)_n(\d+)_f([\d.e-]+)_s(\d+)_w(\d+)_m([01])(?:_r([\d.e-]+))?(?:_u(\d+))?")
_BACKUP_FILE = "batchfit.txt"


@dataclasses.dataclass(frozen=True)
class Record:
    """The text counts the warm-up in batches, as the optimizer's counter does."""

    plan: Plan
    #: The full rate that the fit left, once its warm-up is over. It tells whether the user has set another since.
    final_rate: float | None = None

    def __str__(self) -> str:
        plan, accumulation = self.plan, self.plan.accumulation_steps
        return (
            f".batchfit{_VERSION}_b{plan.batch_size}_e{plan.effective_batch_size}_a{accumulation}"
            f"_n{plan.base_batch_size or 0}_f{plan.lr_factor!r}"
            f"_s{round(plan.warm_up.first_update * accumulation)}_w{plan.warm_up.updates * accumulation}"
            f"_m{plan.limited_by_memory:d}{'' if self.final_rate is None else f'_r{self.final_rate!r}'}"
            f"{f'_u{plan.users_accumulation}' if plan.users_accumulation else ''}"
        )

    @classmethod
    def parse(cls, text: str) -> Record | None:
        if not (mark := _MARK.search(text)):
            return None
        check_format(int(mark[1]), "This model's batchfit record", _VERSION)
        if not (fields := _FIELDS.match(mark[2])):
            return None
        size, effective, accumulation, base, start, batches, memory = map(int, fields.group(1, 2, 3, 4, 6, 7, 8))
        factor, final_rate = float(fields[5]), None if fields[9] is None else float(fields[9])
        warm_up = WarmUp(batches // accumulation, factor, start / accumulation)
        users = int(fields[10]) if fields[10] else None
        return cls(Plan(size, effective, accumulation, base or None, factor, warm_up, bool(memory), users), final_rate)

    def write_to(self, optimizers: Sequence[keras.Optimizer]) -> None:
        for optimizer in optimizers:
            optimizer.name = _MARK.sub("", optimizer.name) + str(self)


class Backup:
    """The local folder of a `BackupAndRestore` callback, if `fit` has one."""

    def __init__(self, callbacks: Sequence[Any]) -> None:
        folders = [
            str(callback.backup_dir) for callback in callbacks if isinstance(callback, keras.callbacks.BackupAndRestore)
        ]
        self._folder = next((Path(folder) for folder in folders if "://" not in folder), None)
        self._weights = next(self._folder.glob("latest.weights.h5"), None) if self._folder else None
        self.will_restore = self._weights is not None

    def read(self) -> Record | None:
        if self._folder and self.will_restore and (self._folder / _BACKUP_FILE).exists():
            return Record.parse((self._folder / _BACKUP_FILE).read_text())
        return None

    def change_accumulation(self, model: keras.Model, before: int, now: int) -> None:
        """Keras would drop the optimizer's state, whose variables no longer match, so the backup is converted."""
        if self._weights is None or before == now:
            return
        with internals.strategy_scope(model):
            for optimizer in internals.optimizers_of(model):
                internals.set_accumulation(optimizer, before)
            if not model.optimizer.built:
                model.optimizer.build(model.trainable_variables)
            model.load_weights(self._weights)
            for optimizer in internals.optimizers_of(model):
                internals.set_accumulation(optimizer, now)
        converted = self._weights.with_name("converted.weights.h5")
        model.save_weights(converted)
        converted.replace(self._weights)

    def write(self, record: Record) -> None:
        if self._folder:
            self._folder.mkdir(parents=True, exist_ok=True)
            (self._folder / _BACKUP_FILE).write_text(str(record))
