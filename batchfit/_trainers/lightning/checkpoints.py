"""The plan in a checkpoint. Plain numbers, so that it loads without batchfit."""

import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from batchfit._core import stored
from batchfit._core.errors import check_format
from batchfit._plan.plan import Plan
from batchfit._plan.run import Sizes
from batchfit._trainers import records

KEY = "batchfit"
_NEWEST_VERSION = 2


def record_of(plan: Plan, schedule_sizes: Sizes | None) -> dict[str, Any]:
    """`schedule_sizes` are those of the user's own run, where the saved schedulers count its steps.

    Format 2 adds them. Format 1 is written where it says it all, so that older releases can resume it too.
    """
    fields = records.fields_of(plan)
    if schedule_sizes is None:
        return {"format_version": 1, **fields}
    fields["schedule_batch_size"] = schedule_sizes.batch_size
    fields["schedule_effective_batch_size"] = schedule_sizes.effective_batch_size
    return {"format_version": 2, **fields}


class _Skipped:
    """Stands for any class or function that a pickle names, and for what is made of it."""

    def __init__(self, *_: object, **__: object) -> None:
        pass

    __call__ = __setstate__ = __setitem__ = append = extend = __init__


class _PlainValues(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _Skipped

    def persistent_load(self, key: Any) -> None:
        return None


def read_ahead(path: Any) -> dict[str, Any]:
    """Our record alone, from a sharded run's checkpoint: one file, or a folder of shards with the rest beside them.

    It loads no tensor and runs no code, so whether to trust the file stays Lightning's decision.
    """
    with zipfile.ZipFile(Path(path, "meta.pt") if Path(path).is_dir() else path) as archive:
        name = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
        with archive.open(name) as file:
            return {KEY: _PlainValues(file).load().get(KEY)}


def read(checkpoint: Mapping[str, Any], devices: int) -> tuple[Plan | None, Sizes | None]:
    """The plan, and sizes that give the saved schedulers the same number of updates on this many devices."""
    if (record := checkpoint.get(KEY)) is None:
        return None, None
    plan = _checked_plan(record)
    if not (effective := record.get("schedule_effective_batch_size")):
        return plan, None
    per_device = max(1, effective // devices)
    accumulation = max(1, round(per_device / record["schedule_batch_size"]))
    return plan, Sizes(per_device // accumulation, effective, accumulation)


def _checked_plan(record: Any) -> Plan:
    what = "This checkpoint's batchfit record"
    with stored.reading(what, f"Resume from another, or delete its {KEY!r} entry and pass the batch size it had."):
        check_format(stored.as_fields(record)["format_version"], what, _NEWEST_VERSION)
        if "schedule_effective_batch_size" in record:
            stored.require_counts(record, "schedule_batch_size", "schedule_effective_batch_size")
        return records.plan_in(record)
