"""A function `step(batch_size)` as a workload."""

import contextlib
import functools
import inspect
import types
from typing import Any

from batchfit._backends import registry
from batchfit._backends.framework import Framework, State
from batchfit._core.attributes import declared
from batchfit._core.errors import InputError
from batchfit._data.data import Data
from batchfit._plan.run import Run
from batchfit._trial.closures import outer_variables
from batchfit._trial.device import Step
from batchfit._trial.observation import Call
from batchfit._trial.ranks import Ranks
from batchfit._trial.snapshot import Snapshot
from batchfit._trial.workload import Anatomy, Workload


def _framework_of(step: Any, state: State) -> Framework:
    """The framework of the state, or else of what the step refers to, or else the only one imported."""
    loaded = registry.loaded()
    used = [step, *(value for value, _ in outer_variables(step))]
    modules = [value.__name__ if isinstance(value, types.ModuleType) else type(value).__module__ for value in used]
    packages = {module.split(".")[0] for module in modules}
    candidates = [framework for framework in loaded if framework.owns(state)]
    candidates += [framework for framework in loaded if packages.intersection(framework.packages)]
    if candidates:
        return candidates[0]
    return loaded[0] if len(loaded) == 1 else Framework()


def _is_a_size(value: object) -> bool:
    counts = value if isinstance(value, tuple) else (value,)
    return isinstance(declared(value, "shape"), tuple) or all(type(count) is int for count in counts)


class StepWorkload(Workload):
    def __init__(self, step: Any, state: State, optimizer: Any, data: Data, trains: bool, ranks: Ranks) -> None:
        try:
            inspect.signature(step).bind(2)
        except TypeError as error:
            raise InputError(f"The step function must take the batch size as its one argument: {error}.") from None
        self._step, self.trains, self.ranks = step, trains, ranks
        self._state = [*state, *([optimizer] if optimizer is not None else [])]
        self._framework = _framework_of(step, self._state)
        self.device = self._framework.device(self._state)
        candidates = [optimizer] if optimizer is not None else state
        facts = (framework.optimizer_facts(candidate) for candidate in candidates for framework in registry.loaded())
        self.run = Run(data, devices=ranks.data_parallel, optimizer=next(filter(None, facts), None))

    def train_step(self, size: int, draw: int) -> Step:
        def step() -> object:
            training = self._framework.training_step(self._state) if self.trains else contextlib.nullcontext()
            with self.ranks.alone(), training:
                return self._step(size)

        return step

    def note_calls(self, size: int, calls: list[Call]) -> None:
        self._framework.note_calls(self.train_step(size, 0), self._state, calls)

    def save(self) -> Snapshot:
        snapshot = Snapshot(
            registry.savers(), [*self._state, *self._framework.hidden_state(self._state)], for_trials=True
        )
        # In JAX a step does not change its state but replaces it: `params = update(params)`.
        for value, rebind in outer_variables(self._step):
            if any(value is root for root in self._state):
                snapshot.on_restore(functools.partial(lambda get, rebind: rebind(get()), snapshot.keep(value), rebind))
        return snapshot

    def ready(self) -> None:
        self._framework.ready(self._state)

    def memory_settings(self) -> object:
        """The function builds its own batches, whose shapes are in its code, or in numbers that it refers to."""
        code = getattr(self._step, "__code__", None)
        constants = [*(code.co_consts if code else ()), *(value for value, _ in outer_variables(self._step))]
        return code and code.co_code, [getattr(value, "shape", value) for value in constants if _is_a_size(value)]

    def anatomy(self) -> Anatomy:
        return self._framework.anatomy(self._state)
