"""The names and sizes of a model's parts, for reports."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from batchfit._trial.frames import Layers
from batchfit._trial.workload import Weight


def _named_modules(roots: Iterable[object]) -> list[tuple[str, Any]]:
    models = [each for each in roots if isinstance(each, torch.nn.Module)]
    return [pair for model in models for pair in getattr(model, "_orig_mod", model).named_modules()]


def layers(roots: Iterable[object]) -> Layers:
    return {id(module): (name, type(module).__name__) for name, module in _named_modules(roots) if name}


def weights(roots: Iterable[object]) -> list[Weight]:
    found: dict[int, Weight] = {}
    for path, module in _named_modules(roots):
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            if not torch.nn.parameter.is_lazy(tensor):
                where = f"{path}.{name} ({type(module).__name__})".lstrip(".")
                nbytes = tensor.numel() * tensor.element_size()
                found.setdefault(id(tensor), Weight(where, tuple(tensor.shape), nbytes, tensor.requires_grad))
    return list(found.values())
