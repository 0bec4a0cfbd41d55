"""What accelerate and Fabric put around models, optimizers and loaders."""

import contextlib
import dataclasses
import gc
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from batchfit._backends import private_names

_FABRICS = ("lightning.fabric.wrappers", "lightning_fabric.wrappers")
#: Where each keeps the loader that it wraps.
_INNER_LOADERS = {"accelerate": "base_dataloader", "lightning": "_dataloader", "lightning_fabric": "_dataloader"}


def bare(optimizer: torch.optim.Optimizer) -> Any:
    """The one whose groups a wrapper shares. It has the hooks and the class, and calls no callbacks."""
    inner = getattr(optimizer, "optimizer", None)
    is_wrapper = isinstance(inner, torch.optim.Optimizer) and inner.param_groups is optimizer.param_groups
    return bare(inner) if is_wrapper and type(optimizer).__module__.split(".")[0] in _INNER_LOADERS else optimizer


@dataclasses.dataclass(frozen=True)
class Backward:
    """What a model's wrapper does to a loss on its way to the backward pass."""

    scaler: Any = None
    accumulation: Callable[[], int] = lambda: 1
    around: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
    #: What counts the steps of an accumulation.
    counters: tuple[Any, ...] = ()

    def scaled(self, loss: Any) -> Any:
        loss = loss if (steps := self.accumulation()) == 1 else loss / steps
        return loss if self.scaler is None else self.scaler.scale(loss)


def of_accelerator(accelerator: Any) -> Backward:
    counters = (accelerator, accelerator.gradient_state)
    return Backward(accelerator.scaler, lambda: accelerator.gradient_accumulation_steps, counters=counters)


def backward_of(model: torch.nn.Module) -> Backward:
    for fabric in filter(None, map(sys.modules.get, _FABRICS)):
        if isinstance(model, fabric._FabricModule):
            scaler = getattr(model._strategy.precision, "scaler", None)
            return Backward(scaler, around=lambda: _as_fabrics_backward(fabric))  # noqa: B023 - the loop ends here
    private_names.require("accelerate")  # a mark that has moved would look like a model without it
    if any("_is_accelerate_prepared" in vars(layer) for layer in model.modules()):
        # A model does not know its accelerator.
        kind, layers = sys.modules["accelerate"].Accelerator, set(model.modules())
        for found in gc.get_objects():
            if issubclass(type(found), kind) and vars(found) and not layers.isdisjoint(found._models):
                return of_accelerator(found)
    return Backward()


@contextlib.contextmanager
def _as_fabrics_backward(fabric: Any) -> Iterator[None]:
    """Fabric refuses a backward pass that does not come through it, lest the loss go unscaled."""
    before, fabric._in_fabric_backward = fabric._in_fabric_backward, True
    try:
        yield
    finally:
        fabric._in_fabric_backward = before


def _place_of_inner(loader: Any) -> str | None:
    name = _INNER_LOADERS.get(type(loader).__module__.split(".")[0])
    return name if name in getattr(loader, "__dict__", ()) else None


def inner_loader(loader: Any) -> Any:
    return vars(loader)[name] if (name := _place_of_inner(loader)) else loader


def around_loader(wrapper: Any, loader: Any) -> Any:
    """A wrapper like that one, around another loader."""
    name, twin = _place_of_inner(wrapper), object.__new__(type(wrapper))
    # Fabric's has copied its loader's attributes.
    copied = {key: value for key, value in vars(loader).items() if key in vars(wrapper)}
    vars(twin).update(vars(wrapper) | copied | {name: loader})
    return twin
