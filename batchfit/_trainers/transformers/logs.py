"""Makes the numbers that TRL's trainers note in each pass those of the batch, where that is cut by length."""

import collections
import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import transformers

from batchfit._recovery.work import DoesNotAddUpError
from batchfit._trainers.overrides import Override


class _Noted(collections.defaultdict[str, list[Any]]):
    """A list that the step asks for is averaged. One that it assigns holds a running total."""

    def __init__(self) -> None:
        super().__init__(list)
        self.averaged: set[str] = set()

    def __missing__(self, name: str) -> list[Any]:
        self.averaged.add(name)
        return super().__missing__(name)


def _refuse(original: Callable[..., None], *_: object, **__: object) -> None:
    raise DoesNotAddUpError("the step calls log()")


def are_noted_by(trainer: transformers.Trainer) -> bool:
    by_mode = vars(trainer).get("_metrics")
    return isinstance(by_mode, dict) and isinstance(by_mode.get("train"), collections.defaultdict)


@contextlib.contextmanager
def held_back(trainer: transformers.Trainer) -> Iterator[dict[str, Any]]:
    """Yields what the pass has noted, once it has ended."""
    by_mode = trainer._metrics if are_noted_by(trainer) else {"train": None}
    noted, logs = _Noted(), dict[str, Any]()
    original, by_mode["train"] = by_mode["train"], noted
    try:
        with Override(trainer, "log", _refuse):
            yield logs
    finally:
        by_mode["train"] = original
    if any(len(values) != 1 for values in noted.values()):
        raise DoesNotAddUpError("the step notes several values under one name")
    logs["means"] = {name: values[0] for name, values in noted.items() if name in noted.averaged}
    logs["totals"] = {name: values[0] for name, values in noted.items() if name not in noted.averaged}


def write(trainer: transformers.Trainer, logs: Mapping[str, Mapping[str, Any]]) -> None:
    for name, mean in logs["means"].items():
        trainer._metrics["train"][name].append(mean)
    for name, total in logs["totals"].items():
        trainer._metrics["train"][name] = [total]
