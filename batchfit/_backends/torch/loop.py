"""The forward and backward pass of a loop that is written by hand, as work that can be done in parts."""

import dataclasses
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from batchfit._backends.torch import sharding, wrappers
from batchfit._backends.torch.devices import device_for, main_device
from batchfit._backends.torch.gradients import leaves_of
from batchfit._backends.torch.in_parts import LOSS, GradientWork, Tracked
from batchfit._backends.torch.module import total_of
from batchfit._core.errors import InputError
from batchfit._recovery.merging import Rules
from batchfit._recovery.parts import Part
from batchfit._recovery.work import Work
from batchfit._trial.device import Device


class Loop:
    def __init__(self, model: Any, compute_loss: Callable[[Any, Any], Any], scaler: Any) -> None:
        if sharding.is_sharded(model):
            raise InputError(
                "Guard cannot run a sharded model's batch in parts, since each part would need the other ranks. "
                "Size the batch with find_max_batch(), and call backward() yourself."
            )
        self.tracked, self._compute_loss = Tracked(model), compute_loss
        own = wrappers.backward_of(model)
        self.backward = dataclasses.replace(own, scaler=scaler or own.scaler)
        self.tracked.gradients.watch(model.parameters())
        self._has_seen_a_graph = False
        weakref.finalize(self, self.tracked.close)

    def devices(self) -> list[Device]:
        return [device_for(main_device(list(self.tracked.model.parameters())), list)]

    def work_on(self, batch: Any, weight: float) -> Work:
        return _Backward(self, batch, functools.partial(self._scaled, weight))

    def _scaled(self, weight: float, loss: Any) -> Any:
        return self.backward.scaled(loss if weight == 1 else loss * weight)

    def loss(self, batch: Any) -> Any:
        loss = total_of(self._compute_loss(self.tracked.model, batch))
        if not (isinstance(loss, torch.Tensor) and loss.numel() == 1):
            got = f"a tensor of shape {list(loss.shape)}" if torch.is_tensor(loss) else f"a {type(loss).__name__}"
            raise InputError(f"compute_loss must return the loss as one number in a tensor, and gave {got}.")
        if not self._has_seen_a_graph and loss.requires_grad:  # a loss may have weights of its own
            self._has_seen_a_graph = True
            self.tracked.gradients.watch(leaves_of(loss))
        return loss


class _Backward(GradientWork):
    def __init__(self, loop: Loop, batch: Any, scaled: Callable[[Any], Any]) -> None:
        super().__init__(loop.tracked, loop.tracked.model, torch.Tensor.backward, scaled)
        self._loop, self._batch = loop, batch

    def whole(self) -> Any:
        self.begin()
        loss = self._loop.loss(self._batch)
        self.has_run_forward = True
        self._scaled(loss).backward()
        return loss.detach()

    def forward(self, batch: Any) -> dict[str, Any]:
        return {"output": {"loss": self._loop.loss(batch).reshape(())}}

    def finish(self, parts: list[Part], results: list[Any], rules: Rules) -> Any:
        loss = rules.merged(parts, [result["output"]["loss"] for result in results], LOSS)
        self.stand_in(loss).backward()
        return loss
