"""Notes the shapes that a model's layers are called with."""

import contextlib
from typing import Any

import torch

from batchfit._backends.torch import compiling
from batchfit._trial.device import Step
from batchfit._trial.workload import LayerInputs


def layer_inputs_of(model: torch.nn.Module, step: Step) -> LayerInputs:
    seen = LayerInputs()

    def note(layer: torch.nn.Module, arguments: Any) -> None:
        first = arguments[0] if arguments else None
        if isinstance(first, torch.Tensor) and first.is_floating_point() and not first.is_nested:
            seen[id(layer), tuple(first.shape)] += 1

    with contextlib.ExitStack() as hooks, compiling.compiled_apart(eagerly=True):
        for layer in model.modules():
            if (
                not isinstance(layer, torch.jit.ScriptModule)
                and next(layer.parameters(recurse=False), None) is not None
            ):
                hooks.enter_context(layer.register_forward_pre_hook(note))
        step()
    return seen
