"""Makes `self.log` happen once for a batch that is run in parts, with the value that the whole batch would have had."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from batchfit._backends.torch import tensors
from batchfit._recovery.merging import Rule, Rules
from batchfit._recovery.parts import Part
from batchfit._trainers.lightning import step_internals
from batchfit._trainers.lightning.base import Trainer

#: By name: the value that was logged, and the batch size that was given with it.
Logged = dict[str, dict[str, Any]]
#: How to merge a value whose rule could not be seen.
_BY_REDUCTION = {"sum": Rule.SUM, "max": Rule.MAX, "min": Rule.MIN}


class Logs:
    def __init__(self, trainer: Trainer) -> None:
        self._written: set[str] = set()
        #: What an attempt had logged before it failed. That stands, and is not logged again.
        self._standing: set[str] = set()
        self._held: Logged | None = None
        #: Holds what is being held back, for whoever watches a pass for its effects.
        self.held_now: list[Logged] = []
        self._calls: dict[str, Callable[..., None]] = {}
        self._reductions: dict[str, str] = {}
        self.overrides = step_internals.around_logging(trainer, torch.compiler.disable(self._log))

    def begin_batch(self) -> None:
        self._written, self._standing = set(), set()

    def after_error(self) -> None:
        self._standing |= self._written

    def _log(self, log: Callable[..., None], hook: str, name: str, value: Any, **settings: Any) -> None:
        if self._held is None:
            self._written.add(name)
            if name not in self._standing:
                log(hook, name, value, **settings)
            return
        metric = None if isinstance(value, torch.Tensor) else value
        number = value if metric is None else step_internals.value_for_the_batch(metric)
        self._held[name] = {"value": tensors.detached(number), "batch_size": settings.pop("batch_size")}

        def log_merged(merged: Any, batch_size: int | None) -> None:
            if metric is not None:
                step_internals.set_value_for_the_batch(metric, merged)
            if name not in self._standing:
                log(hook, name, merged if metric is None else metric, batch_size=batch_size, **settings)

        self._calls[name] = log_merged
        self._reductions[name] = getattr(settings["reduce_fx"], "__name__", settings["reduce_fx"])

    @contextlib.contextmanager
    def held_back(self) -> Iterator[Logged]:
        self._held = {}
        self.held_now[:] = [self._held]
        try:
            yield self._held
        finally:
            self._held = None
            self.held_now.clear()

    def write(self, parts: Sequence[Part], of_each: Sequence[Logged], rules: Rules, known: Mapping[str, Any]) -> None:
        """`known` has the values that need no merging."""
        for name in dict.fromkeys(name for logged in of_each for name in logged):
            if rule := _BY_REDUCTION.get(self._reductions[name]):
                rules.assume(("logs", name, "value"), rule)
            if all(
                logged[name]["batch_size"] == part.rows
                for part, logged in zip(parts, of_each, strict=True)
                if name in logged
            ):
                rules.assume(("logs", name, "batch_size"), Rule.SUM)
            merged = rules.merged(parts, [logged.get(name) for logged in of_each], ("logs", name))
            self._calls[name](
                known.get(name, merged["value"]), merged["batch_size"] and round(float(merged["batch_size"]))
            )
