"""torch's answers about step functions, optimizers and loaders."""

import contextlib
import dataclasses
from typing import Any

import torch

from batchfit._backends.framework import Framework, State
from batchfit._backends.torch import (
    devices,
    observing,
    optimizers,
    schedules,
    steering,
    tensors,  # noqa: F401 - registers
    wrappers,
)
from batchfit._backends.torch.anatomy import anatomy_of
from batchfit._backends.torch.data import from_loader
from batchfit._backends.torch.ranks import ranks_behind
from batchfit._backends.torch.state import TorchSaver, reachable, started_accelerators
from batchfit._data.data import Data
from batchfit._data.scan import Scan
from batchfit._data.views import detached
from batchfit._plan.run import OptimizerFacts
from batchfit._trial.device import Device, Step
from batchfit._trial.observation import Call
from batchfit._trial.ranks import Needs, Ranks
from batchfit._trial.workload import Anatomy


def _all(kind: Any, state: State) -> list[Any]:
    return [root for root in state if isinstance(root, kind)]


class Torch(Framework):
    packages = ("torch",)
    saver = TorchSaver()

    def owns(self, state: State) -> bool:
        return any(isinstance(value, torch.Tensor | torch.nn.Module) for value in reachable(state))

    def device(self, state: State) -> Device:
        return devices.device_for(devices.main_device(state), lambda: state)

    def ranks(self, state: State, needs: Needs) -> Ranks | None:
        return ranks_behind(state, needs)

    def devices_in_use(self) -> list[Device]:
        return [devices.device_for(backend.__name__.split(".")[-1], list) for backend in started_accelerators()]

    def anatomy(self, state: State) -> Anatomy:
        return anatomy_of(state)

    def hidden_state(self, state: State) -> State:
        found = map(wrappers.backward_of, _all(torch.nn.Module, state))
        return [part for backward in found for part in (backward.scaler, *backward.counters)]

    def ready(self, state: State) -> None:
        for scaler in _all(torch.amp.GradScaler, [*state, *self.hidden_state(state)]):
            optimizers.reset_loss_scale(scaler)

    def training_step(self, state: State) -> contextlib.AbstractContextManager[None]:
        return optimizers.ensuring_state(_all(torch.optim.Optimizer, state))

    def note_calls(self, step: Step, state: State, calls: list[Call]) -> None:
        if layers := anatomy_of(state).layers:
            observing.note_calls(step, layers, calls)

    def optimizer_facts(self, optimizer: object) -> OptimizerFacts | None:
        if not isinstance(optimizer, torch.optim.Optimizer):
            return None
        return optimizers.facts(optimizer, schedules.schedulers_of(optimizer))

    def scale(self, optimizer: torch.optim.Optimizer, factor: float) -> None:
        steering.scale_for_good(wrappers.bare(optimizer), factor)

    def data(self, source: Any, scan: Scan | None) -> Data | None:
        if not isinstance(loader := wrappers.inner_loader(source), torch.utils.data.DataLoader):
            return None
        data = from_loader(loader, scan)
        if loader is source or (resized := data.resized) is None:
            return data
        return dataclasses.replace(data, resized=lambda size: wrappers.around_loader(source, detached(resized(size))))


FRAMEWORK = Torch()
