"""A function `step(batch_size)` as a workload."""

from __future__ import annotations

import contextlib
import functools
import inspect
import types
from collections.abc import Iterator, Mapping
from typing import Any

from batchfit._api import known
from batchfit._backends.framework import Framework, State
from batchfit._core.errors import InputError
from batchfit._trial.closures import outer_variables
from batchfit._trial.frames import Layers
from batchfit._trial.snapshot import Snapshot
from batchfit._trial.workload import Run, Step, Weight, Workload


def as_state(state: object) -> list[Any]:
    """One object, or a dict of them, is as good as a list."""
    roots = list(state) if type(state) in (list, tuple) else [state]  # type: ignore[call-overload]
    for root in roots:
        if isinstance(root, Iterator | str | int | float):
            raise InputError(
                f"state= holds {root!r}, which cannot be put back. Pass the model, optimizer and the like."
            )
    named = [each for root in roots if isinstance(root, Mapping) for each in root.values()]
    return roots + [each for each in named if hasattr(each, "state_dict") or hasattr(each, "variables")]


def _framework_of(step: Any, state: State) -> Framework:
    """By the state; failing that by what the step refers to; failing that the only one imported."""
    loaded = known.frameworks()
    used = [step, *(value for value, _ in outer_variables(step))]
    packages = {
        (each.__name__ if isinstance(each, types.ModuleType) else type(each).__module__).split(".")[0] for each in used
    }
    candidates = (
        [each for each in loaded if each.owns(state)]
        or [each for each in loaded if packages.intersection(each.packages)]
        or loaded[:1] * (len(loaded) == 1)
    )
    return next(iter(candidates), Framework())


class StepWorkload(Workload):
    def __init__(self, step: Any, state: State, optimizer: Any, run: Run, trains: bool) -> None:
        try:
            inspect.signature(step).bind(2)
        except TypeError as error:
            raise InputError(f"The step function must take the batch size as its one argument: {error}.") from None
        self._step, self.run, self.trains = step, run, trains
        self._state = [*state, *([optimizer] if optimizer is not None else [])]
        self._framework = _framework_of(step, self._state)
        self.device = self._framework.device(self._state)
        candidates = [optimizer] if optimizer is not None else state
        facts = (framework.optimizer_facts(each) for each in candidates for framework in known.frameworks())
        run.optimizer = next(filter(None, facts), None)

    def train_step(self, size: int) -> Step:
        def step() -> object:
            with self._framework.training_step(self._state) if self.trains else contextlib.nullcontext():
                return self._step(size)

        return step

    def save(self) -> Snapshot:
        snapshot = Snapshot([each.saver for each in known.frameworks()], self._state, for_trials=True)
        # In JAX a step does not change its state but replaces it: `params = update(params)`.
        for value, rebind in outer_variables(self._step):
            if any(value is root for root in self._state):
                snapshot.on_restore(functools.partial(lambda get, rebind: rebind(get()), snapshot.keep(value), rebind))
        return snapshot

    def ready(self) -> None:
        self._framework.ready(self._state)

    def weights(self) -> list[Weight]:
        return self._framework.weights(self._state)

    def layers(self) -> Layers:
        return self._framework.layers(self._state)

    def optimizer_bytes(self) -> int | None:
        return self._framework.optimizer_bytes(self._state)
