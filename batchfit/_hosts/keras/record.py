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
from batchfit._core.result import check_format
from batchfit._plan.record import Record

_VERSION = 1
_MARK = re.compile(r"\.batchfit(\d+)_(.*)$")
_FIELDS = re.compile(r"b(\d+)_e(\d+)_a(\d+)_n(\d+)_f([\d.e-]+)_s(\d+)_w(\d+)_m([01])(?:_r([\d.e-]+))?")
_BACKUP_FILE = "batchfit.txt"


@dataclasses.dataclass(frozen=True)
class FitRecord(Record):
    warmup_start: int = 0
    limited_by_memory: bool = False
    #: The full rate that the fit left, once its warm-up is over. It tells whether the user has set another since.
    final_rate: float | None = None

    def __str__(self) -> str:
        return (
            f".batchfit{_VERSION}_b{self.batch_size}_e{self.effective_batch_size}_a{self.accumulation_steps}"
            f"_n{self.base_batch_size or 0}_f{self.lr_factor!r}_s{self.warmup_start}_w{self.warmup_steps}"
            f"_m{self.limited_by_memory:d}{'' if self.final_rate is None else f'_r{self.final_rate!r}'}"
        )

    @classmethod
    def parse(cls, text: str) -> FitRecord | None:
        if not (mark := _MARK.search(text)):
            return None
        check_format(int(mark[1]), "This model's batchfit record", _VERSION)
        if not (fields := _FIELDS.match(mark[2])):
            return None
        size, effective, accumulation, base, factor, start, steps, memory, rate = fields.groups()
        sizes = (int(size), int(effective), int(accumulation), int(base) or None)
        return cls(*sizes, float(factor), int(steps), int(start), memory == "1", None if rate is None else float(rate))

    def write_to(self, optimizers: Sequence[Any]) -> None:
        for optimizer in optimizers:
            optimizer.name = _MARK.sub("", optimizer.name) + str(self)


class Backup:
    """The local folder of a `BackupAndRestore` callback, if `fit` has one."""

    def __init__(self, callbacks: Sequence[Any]) -> None:
        folders = [str(each.backup_dir) for each in callbacks if isinstance(each, keras.callbacks.BackupAndRestore)]
        self._folder = next((Path(each) for each in folders if "://" not in each), None)
        self._weights = next(self._folder.glob("latest.weights.h5"), None) if self._folder else None
        self.will_restore = self._weights is not None

    def read(self) -> FitRecord | None:
        if self._folder and self.will_restore and (self._folder / _BACKUP_FILE).exists():
            return FitRecord.parse((self._folder / _BACKUP_FILE).read_text())
        return None

    def change_accumulation(self, model: Any, before: int, now: int) -> None:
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

    def write(self, record: FitRecord) -> None:
        if self._folder:
            self._folder.mkdir(parents=True, exist_ok=True)
            (self._folder / _BACKUP_FILE).write_text(str(record))
