"""Looks at a trial's step from outside: the calls of its modules, its losses and its updates."""

import contextlib
import sys
import traceback
from collections import UserDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from batchfit._backends.torch import sharding
from batchfit._backends.torch.rehearsal import WithoutDropout
from batchfit._backends.torch.state import started_accelerators
from batchfit._data.nodes import leaves
from batchfit._trial.device import Step
from batchfit._trial.frames import Layers
from batchfit._trial.observation import FOLDS, MOST_CALLS, Call, Saving, StepSeen, generators_stamp, joined

_LEAST_SLICE, _MOST_SLICES = 4096, 64
_MOST_ITEMS = 256
#: A rate that stays this small was only multiplied.
_TINY_RATE, _ASSIGNED_RATE = 1e-30, 1e-20


class _ForwardPassEnded(BaseException):
    """No handler of the user's should take it for an error."""


def folded(tensor: torch.Tensor) -> Any:
    """A short vector that is linear in the tensor, and that every value has a part in."""
    values = sharding.local_shard(tensor.detach())
    values = values.to_dense() if values.layout != torch.strided else values
    values = (torch.view_as_real(values) if values.is_complex() else values).flatten()
    rest, dtype = len(values) % FOLDS, torch.promote_types(values.dtype, torch.float32)
    if rest == len(values):
        return values.to("cpu", dtype, copy=True).double()
    table = values[rest:].view(-1, FOLDS)
    # A sum in a wider type first copies its whole input, which is up to four times the tensor.
    slices = [table] if table.dtype == dtype else table.split(max(_LEAST_SLICE, len(table) // _MOST_SLICES))
    sums = torch.stack([one.sum(0, dtype=dtype) for one in slices]).sum(0)
    sums[:rest] += values[:rest]
    return sums.cpu().double()


def _vector_of(tensors: Iterable[torch.Tensor]) -> Any:
    return joined(folded(tensor).numpy() for tensor in tensors)


def _may_be_data(value: object) -> bool:
    """A table that each module is handed is too long to go through at each call, or is read from a disk."""
    if isinstance(value, dict | UserDict | list | tuple):
        return len(value) > _MOST_ITEMS
    return isinstance(value, Mapping)


def _plain_tensors_in(value: Any) -> list[Any]:
    seen: dict[int, object] = {}

    def is_leaf(item: object) -> bool:
        is_repeated = id(item) in seen  # as the parent of a tree's node is
        seen[id(item)] = item
        return is_repeated or torch.is_tensor(item) or _may_be_data(item)

    found = filter(torch.is_tensor, leaves(value, is_leaf))
    return [one for one in found if one.layout == torch.strided and not (one.is_nested or one.is_quantized)]


def _savings(outputs: list[Any]) -> frozenset[Saving]:
    callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe()))
    seen = {
        Saving.CHECKPOINTING: "torch.utils.checkpoint" in callers,
        Saving.HALF_PRECISION: any(one.dtype in (torch.float16, torch.bfloat16) for one in outputs),
    }
    return frozenset(filter(seen.__getitem__, seen))


def _call(name: str, inputs: Any, outputs: Any) -> Call:
    given, made = _plain_tensors_in(inputs), _plain_tensors_in(outputs)
    # A GPU may multiply float32 with the ten bits of TF32.
    dtypes = (torch.float16 if one.is_cuda else one.dtype for one in made if one.is_floating_point())
    epsilon = max((torch.finfo(dtype).eps for dtype in dtypes), default=0)
    states = (module.get_rng_state().numpy().tobytes() for module in (torch, *started_accelerators()))
    output_bytes = sum(one.numel() * one.element_size() for one in made)
    return Call(
        name, _vector_of(given), _vector_of(made), epsilon, generators_stamp(*states), output_bytes, _savings(made)
    )


def note_calls(step: Step, layers: Layers, calls: list[Call]) -> None:
    """Runs `step` up to its first backward pass. The model's own call, or else the loss, comes last."""

    def note(module: torch.nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        path, kind = layers.get(id(module), ("", type(module).__name__))
        if len(calls) < MOST_CALLS and (path or calls):
            calls.append(_call(f"{path} ({kind})" if path else kind, (args, kwargs), output))

    def end(loss: Any, *_: object, **__: object) -> None:
        calls.extend([_call("the loss", (), loss)] if 0 < len(calls) < MOST_CALLS else [])
        raise _ForwardPassEnded

    with (
        torch.nn.modules.module.register_module_forward_hook(note, with_kwargs=True),
        mock.patch.object(torch.autograd, "backward", end),
        contextlib.suppress(_ForwardPassEnded),
    ):
        step()


@contextlib.contextmanager
def _updates_noted(seen: StepSeen) -> Iterator[None]:
    """They are made at a rate of 0, so that the next step meets the same weights."""
    rates: dict[Any, list[Any]] = {}

    def before(optimizer: torch.optim.Optimizer, *_: object) -> None:
        rates.setdefault(optimizer, [group.get("lr") for group in optimizer.param_groups])
        for group in optimizer.param_groups:
            group["lr"] = group.get("lr") and 0.0

    def after(optimizer: torch.optim.Optimizer, *_: object) -> None:
        if optimizer not in rates:  # a subclass's step has called that of its base
            return
        for group, rate in zip(optimizer.param_groups, rates.pop(optimizer), strict=False):
            seen.assigns_rate |= bool(group.get("lr"))  # the closure has
            group["lr"] = rate
        weights = (weight for group in optimizer.param_groups for weight in group["params"])
        gradient = _vector_of(weight.grad for weight in weights if weight.grad is not None)
        if gradient.any():  # otherwise it is a trial's, which only makes the optimizer's state
            seen.updates.append((optimizer, gradient))

    with register_optimizer_step_pre_hook(before), register_optimizer_step_post_hook(after):
        yield


def step_seen(step: Step, optimizers: Sequence[torch.optim.Optimizer]) -> StepSeen:
    """It changes their rates, which the saved copy must bring back."""
    seen, backward = StepSeen(), torch.autograd.backward
    groups = [group for optimizer in optimizers for group in optimizer.param_groups if group.get("lr") is not None]
    for group in groups:
        group["lr"] = _TINY_RATE
    for optimizer in optimizers:  # a trial that accumulates keeps them
        optimizer.zero_grad()

    def note_loss(loss: Any, *args: Any, **kwargs: Any) -> None:
        if torch.is_tensor(loss) and loss.numel() == 1:
            seen.losses.append(float(folded(loss)))
        backward(loss, *args, **kwargs)

    with _updates_noted(seen), mock.patch.object(torch.autograd, "backward", note_loss), WithoutDropout():
        step()
    seen.assigns_rate |= any(group["lr"] > _ASSIGNED_RATE for group in groups)
    seen.updates = _without_wrappers(seen.updates)
    return seen


def _without_wrappers(updates: list[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
    """A wrapper's step, such as that of `ZeroRedundancyOptimizer`, ends after that of the optimizer inside it."""
    kept: list[tuple[Any, Any]] = []
    for optimizer, gradient in updates:
        inner = {id(value) for value in vars(optimizer).values()}
        kept = [*(update for update in kept if id(update[0]) not in inner), (optimizer, gradient)]
    return kept
