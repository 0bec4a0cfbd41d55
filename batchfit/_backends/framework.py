"""What a framework tells the calls about objects that users hand in. Every default says "not mine"."""

import contextlib
from collections.abc import Sequence
from typing import Any

from batchfit._data.data import Data
from batchfit._data.scan import Scan
from batchfit._plan.run import OptimizerFacts
from batchfit._trial.device import Device, Step
from batchfit._trial.observation import Call
from batchfit._trial.ranks import Needs, Ranks
from batchfit._trial.snapshot import Saver
from batchfit._trial.workload import Anatomy

#: The objects that a step changes: `state=`.
State = Sequence[Any]


class Framework:
    #: The top-level packages whose objects mark a step function as this framework's.
    packages: tuple[str, ...] = ()
    saver = Saver()

    def owns(self, state: State) -> bool:
        return False

    def device(self, state: State) -> Device:
        return Device()

    def ranks(self, state: State, needs: Needs) -> Ranks | None:
        """The ranks that a step on this state needs. Refuses a kind that cannot be searched."""
        return None

    def devices_in_use(self) -> list[Device]:
        """The devices that can be read without starting a runtime."""
        return []

    def anatomy(self, state: State) -> Anatomy:
        return Anatomy()

    def hidden_state(self, state: State) -> State:
        """What a step changes through these objects, though it does not hang on them."""
        return []

    def ready(self, state: State) -> None:
        """Prepare saved state for trials."""

    def training_step(self, state: State) -> contextlib.AbstractContextManager[None]:
        """Surrounds each call of a step function that trains."""
        return contextlib.nullcontext()

    def note_calls(self, step: Step, state: State, calls: list[Call]) -> None:
        """Records the calls of the modules in `state`, where they can be seen inside a step function."""

    def optimizer_facts(self, optimizer: object) -> OptimizerFacts | None:
        return None

    def scale(self, optimizer: Any, factor: float) -> None:
        """Multiplies the learning rate of an optimizer that `optimizer_facts` knew."""
        raise NotImplementedError

    def data(self, source: Any, scan: Scan | None) -> Data | None:
        """See `registry.data_of`."""
        return None
