"""The record of a search in a checkpoint. Plain numbers, so that it loads without batchfit."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from batchfit._core.result import check_format
from batchfit._plan.record import Record

_KEY, _NEWEST_VERSION = "batchfit", 2


@dataclasses.dataclass(frozen=True)
class CheckpointRecord(Record):
    #: Set when the saved schedulers count the steps of the user's own run, which had these sizes. New in format 2.
    schedule_batch_size: int | None = None
    schedule_effective_batch_size: int | None = None

    def with_schedule_sizes(self, own: Record) -> CheckpointRecord:
        return dataclasses.replace(
            self, schedule_batch_size=own.batch_size, schedule_effective_batch_size=own.effective_batch_size
        )

    def schedule_sizes(self, devices: int) -> Record | None:
        """Sizes that give the schedulers the same number of updates on this many devices."""
        if not (self.schedule_batch_size and self.schedule_effective_batch_size):
            return None
        per_device = max(1, self.schedule_effective_batch_size // devices)
        accumulation = max(1, round(per_device / self.schedule_batch_size))
        return Record(per_device // accumulation, self.schedule_effective_batch_size, accumulation)


def write(record: CheckpointRecord, checkpoint: dict[str, Any]) -> None:
    """In format 1 where that says it all, so that older releases can resume it too."""
    fields = dataclasses.asdict(record)
    if record.schedule_batch_size:
        checkpoint[_KEY] = {"format_version": 2, **fields}
    else:
        checkpoint[_KEY] = {
            "format_version": 1,
            **{each.name: fields[each.name] for each in dataclasses.fields(Record)},
        }


def read(checkpoint: Mapping[str, Any]) -> CheckpointRecord | None:
    if _KEY not in checkpoint:
        return None
    fields = dict(checkpoint[_KEY])
    check_format(fields.pop("format_version", None), "This checkpoint's batchfit record", _NEWEST_VERSION)
    return CheckpointRecord(**fields)
