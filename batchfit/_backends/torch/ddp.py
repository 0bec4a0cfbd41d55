"""Ways round `DistributedDataParallel`, for steps that the other ranks do not take."""

import contextlib
import gc
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel


def wrappers_in(models: Iterable[torch.nn.Module]) -> list[Any]:
    layers = dict.fromkeys(layer for model in models for layer in model.modules())
    return [layer for layer in layers if isinstance(layer, DistributedDataParallel)]


def wrappers_around(weights: Iterable[Any]) -> list[Any]:
    """A module does not know that it is wrapped, and its wrapper's hooks act all the same."""
    weight_ids = set(map(id, weights))
    found = [value for value in gc.get_objects() if issubclass(type(value), DistributedDataParallel)]
    return [wrapper for wrapper in found if not weight_ids.isdisjoint(map(id, wrapper.parameters()))]


@contextlib.contextmanager
def forward_replaced(module: torch.nn.Module, forward: Any) -> Iterator[None]:
    original = vars(module).get("forward")
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        del vars(module)["forward"]
        if original is not None:
            vars(module)["forward"] = original


def bypassed(wrapper: Any) -> contextlib.AbstractContextManager[None]:
    """Inside, a call of the wrapper goes straight to its module."""

    def call_module(*inputs: Any, **keywords: Any) -> Any:
        if devices := wrapper.device_ids:
            (inputs,), (keywords,) = wrapper.to_kwargs(inputs, keywords, devices[0])
        return wrapper.module(*inputs, **keywords)

    return forward_replaced(wrapper, call_module)


@contextlib.contextmanager
def kept_out_of_steps(wrapper: Any) -> Iterator[None]:
    """Inside, DDP learns of no step, not even of its backward pass.

    Its reducer hooks each weight's node in the graph, and counts what passes: `static_graph` then waits for as many
    gradients in every step, and `find_unused_parameters` takes those weights for used. The hooks cannot be taken off
    and put back. So each weight trades its inner tensor for one with the same memory and a node of its own.
    """
    with bypassed(wrapper), contextlib.ExitStack() as stack:
        for weight in wrapper.parameters():
            if weight.requires_grad:
                stack.enter_context(_with_a_new_node(weight))
        yield


@contextlib.contextmanager
def _with_a_new_node(weight: Any) -> Iterator[None]:
    aside = torch.nn.Parameter(weight.data)
    aside.grad = weight.grad

    def trade() -> None:
        torch._C._swap_tensor_impl(weight, aside)
        for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
            if (hooks := getattr(weight, name)) is not None:
                setattr(weight, name, hooks)  # this installs them in the inner tensor

    trade()
    try:
        yield
    finally:
        aside.data, aside.grad = weight.data, weight.grad
        trade()
