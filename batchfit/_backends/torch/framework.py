"""torch's answers about step functions, optimizers and loaders."""

from __future__ import annotations

import contextlib
from typing import Any

import torch

from batchfit._backends.framework import Framework, State
from batchfit._backends.torch import anatomy, devices, loaders, optimizers, schedules, steering
from batchfit._backends.torch.state import TorchSaver, reachable
from batchfit._trial.frames import Layers
from batchfit._trial.workload import Device, OptimizerFacts, Weight


def _all(kind: Any, state: State) -> list[Any]:
    return [each for each in state if isinstance(each, kind)]


class Torch(Framework):
    packages = ("torch",)
    saver = TorchSaver()

    def owns(self, state: State) -> bool:
        return any(isinstance(each, torch.Tensor | torch.nn.Module) for each in reachable(state))

    def device(self, state: State) -> Device:
        return devices.device_for(devices.main_device(state), lambda: state)

    def devices_in_use(self) -> list[Device]:
        return devices.devices_in_use()

    def weights(self, state: State) -> list[Weight]:
        return anatomy.weights(state)

    def layers(self, state: State) -> Layers:
        return anatomy.layers(state)

    def optimizer_bytes(self, state: State) -> int | None:
        return optimizers.state_bytes(_all(torch.optim.Optimizer, state))

    def ready(self, state: State) -> None:
        for scaler in _all(torch.amp.GradScaler, state):
            optimizers.calm(scaler)

    def training_step(self, state: State) -> contextlib.AbstractContextManager[None]:
        return optimizers.ensuring_state(_all(torch.optim.Optimizer, state))

    def optimizer_facts(self, optimizer: object) -> OptimizerFacts | None:
        if not isinstance(optimizer, torch.optim.Optimizer):
            return None
        return optimizers.facts(optimizer, schedules.schedulers_of(optimizer))

    def scale(self, optimizer: Any, factor: float) -> None:
        steering.scale_for_good(optimizer, factor)

    def rebatch(self, data: object, size: int) -> Any:
        return loaders.rebatch(data, size) if isinstance(data, torch.utils.data.DataLoader) else None
