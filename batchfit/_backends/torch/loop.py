"""The forward and backward pass of a loop that is written by hand, as the executor's work."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch

from batchfit._backends.torch import wrappers
from batchfit._backends.torch.devices import device_for, main_device
from batchfit._backends.torch.gradients import leaves_of
from batchfit._backends.torch.in_parts import GradientWork
from batchfit._backends.torch.work import Tracked
from batchfit._core.errors import InputError
from batchfit._core.options import LossReduction
from batchfit._data.nodes import Batch
from batchfit._recovery.merging import Rules
from batchfit._recovery.parts import Part
from batchfit._recovery.work import Work
from batchfit._trial.device import Device


def total_of(loss: Any) -> Any:
    """A dict gives its "loss", or else the sum of its values if each is one number, as those of a detector are."""
    if not isinstance(loss, Mapping):
        return loss
    are_losses = loss and all(torch.is_tensor(value) and value.ndim == 0 for value in loss.values())
    return loss.get("loss", sum(loss.values()) if are_losses else loss)


class Loop:
    def __init__(
        self,
        model: torch.nn.Module,
        compute_loss: Callable[[Any, Any], Any],
        scaler: Any,
        loss_reduction: LossReduction = "auto",
    ) -> None:
        self.tracked, self.compute_loss = Tracked(model, loss_reduction=loss_reduction), compute_loss
        of_wrapper = wrappers.backward_of(model)
        self.backward = dataclasses.replace(of_wrapper, scaler=scaler or of_wrapper.scaler)
        self.tracked.gradients.watch(model.parameters())
        self._has_seen_a_graph = False
        weakref.finalize(self, self.tracked.close)

    def devices(self) -> list[Device]:
        return [device_for(main_device(list(self.tracked.model.parameters())), list)]

    def work_on(self, batch: Batch, weight: float) -> Work:
        return _Backward(self, batch, functools.partial(self._scaled, weight))

    def _scaled(self, weight: float, loss: Any) -> Any:
        return self.backward.scaled(loss if weight == 1 else loss * weight)

    def loss(self, batch: Batch) -> Any:
        loss = total_of(self.compute_loss(self.tracked.model, batch))
        if not (isinstance(loss, torch.Tensor) and loss.numel() == 1):
            got = f"a tensor of shape {list(loss.shape)}" if torch.is_tensor(loss) else f"a {type(loss).__name__}"
            raise InputError(f"compute_loss must return the loss as one number in a tensor, and gave {got}.")
        if not self._has_seen_a_graph and loss.requires_grad:  # a loss may have weights of its own
            self._has_seen_a_graph = True
            self.tracked.gradients.watch(leaves_of(loss))
        return loss


class _Backward(GradientWork):
    def __init__(self, loop: Loop, batch: Batch, scaled: Callable[[Any], Any]) -> None:
        super().__init__(loop.tracked, torch.Tensor.backward, scaled, functions=[loop.compute_loss])
        self._loop, self._batch = loop, batch

    def whole(self) -> Any:
        self.begin()
        loss = self._loop.loss(self._batch)
        self._scaled(loss).backward()
        return loss.detach()

    def forward(self, batch: Batch) -> dict[str, Any]:
        return {"output": {"loss": self._loop.loss(batch).reshape(())}}

    def finish(self, parts: list[Part], results: list[Any], rules: Rules) -> Any:
        if self.total_loss is None:  # no part had a gradient
            return rules.merged(parts, [result["output"]["loss"] for result in results])
        self.stand_in().backward()
        return self.total_loss
