"""Lets one rank of DDP run a batch in parts while the others wait, and then take its part in their collectives.

The others expect one broadcast of buffers for each call of the wrapper, and each bucket of gradients once. So parts go
round the wrapper, which is called on a stand-in instead.
"""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from batchfit._backends.torch import collectives, ddp


class Peers:
    """This base is a model without DDP's wrapper."""

    are_waiting = False
    #: DDP has seen the forward pass end, and would reduce each gradient as soon as it came.
    expects_gradients = False
    must_not_see_gradients = False

    def begin_batch(self) -> None:
        """Called before each batch."""

    def has_sent_gradients(self) -> bool:
        """Whether those of the backward pass that has just failed are on their way to the other ranks."""
        return False

    def begin_part(self) -> None:
        """Called before each part."""

    def alone(self) -> contextlib.AbstractContextManager[object]:
        """Surrounds the parts of a batch."""
        return collectives.refused()

    def kept_out(self) -> contextlib.AbstractContextManager[object]:
        """Surrounds backward passes whose gradients are thrown away."""
        return contextlib.nullcontext()

    def uncounted(self) -> contextlib.AbstractContextManager[object]:
        """Surrounds forward passes for which the other ranks make none."""
        return contextlib.nullcontext()

    def stand_in(self, loss: Any, weights: Iterable[Any]) -> Any:
        """Has the value of `loss`. Its backward pass adds nothing, and has the gradients of `weights` reduced."""
        return _StandIn.apply(loss.detach().requires_grad_())

    def rejoin(self, output: Any = None) -> Any:
        """Completes the calls of the wrapper that the other ranks have made. `output` is what they return."""
        return output

    def close(self) -> None:
        """Called when no more batches will come."""


def peers_of(model: torch.nn.Module) -> Peers:
    wrappers = ddp.wrappers_in([model])
    return _OtherRanks(wrappers[0]) if wrappers else Peers()


class _StandIn(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, loss: Any, *weights: Any) -> Any:
        return loss.detach()

    @staticmethod
    def backward(context: Any, *gradients: Any) -> tuple[None, ...]:
        return (None,) * len(context.needs_input_grad)


class _Calls:
    """A hook that counts. It can be pickled, as the wrapper that holds it may be."""

    count = 0

    def __call__(self, *_: object) -> None:
        self.count += 1


class _OtherRanks(Peers):
    are_waiting = True

    def __init__(self, wrapper: Any) -> None:
        self._wrapper, self._begun, self._ended = wrapper, _Calls(), _Calls()
        self._hooks = [wrapper.register_forward_pre_hook(self._begun), wrapper.register_forward_hook(self._ended)]
        self._broadcasts, self._is_alone = 0, False

    def begin_batch(self) -> None:
        self._begun.count = self._ended.count = 0
        self.expects_gradients = False

    def has_sent_gradients(self) -> bool:
        return bool(self._ended.count and self._wrapper.require_backward_grad_sync and not self._is_alone)

    def begin_part(self) -> None:
        self._begun.count = 0

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        wrapper = self._wrapper
        self.expects_gradients = bool(self._ended.count and wrapper.require_backward_grad_sync)
        # A static graph counts every gradient that it sees, also outside its own steps.
        self.must_not_see_gradients = self.expects_gradients or wrapper.static_graph
        if not (self._begun.count or wrapper.static_graph):  # now, so that the others can get on with their own batch
            with wrapper.no_sync():
                self._call(None)
        self._broadcasts = self._begun.count
        self._is_alone = True
        try:
            with ddp.bypassed(wrapper), collectives.refused():
                yield
        finally:
            self._is_alone = False

    def kept_out(self) -> contextlib.AbstractContextManager[object]:
        return ddp.kept_out_of_steps(self._wrapper)

    @contextlib.contextmanager
    def uncounted(self) -> Iterator[None]:
        calls = self._begun.count, self._ended.count
        try:
            yield
        finally:
            self._begun.count, self._ended.count = calls

    def _call(self, output: Any) -> Any:
        with ddp.forward_replaced(self._wrapper.module, lambda _: output):
            return self._wrapper(None)

    def stand_in(self, loss: Any, weights: Iterable[Any]) -> Any:
        return self.rejoin(_StandIn.apply(loss.detach().requires_grad_(), *weights))

    def rejoin(self, output: Any = None) -> Any:
        wrapper, missing = self._wrapper, self._begun.count - self._broadcasts
        for _ in range(missing):  # a step may call the model several times
            wrapper.require_forward_param_sync = torch.is_grad_enabled() and wrapper.require_backward_grad_sync
            output = self._call(output)
        if missing > 0 or self.expects_gradients:
            return output
        wrapper.require_forward_param_sync = False
        return self._call(output)

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
