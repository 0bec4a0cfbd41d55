"""The names, sizes and settings of a model's parts."""

from collections.abc import Sequence
from typing import Any

import torch

from batchfit._backends.torch.sharding import local_shard
from batchfit._backends.torch.state import reachable, storage_bytes
from batchfit._trial.workload import Anatomy, Weight


def anatomy_of(roots: Sequence[object]) -> Anatomy:
    models = [getattr(root, "_orig_mod", root) for root in roots if isinstance(root, torch.nn.Module)]
    modules = [pair for model in models for pair in model.named_modules()]
    weights: dict[int, Weight] = {}
    for path, module in modules:
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            if not torch.nn.parameter.is_lazy(tensor):
                where = f"{path}.{name} ({type(module).__name__})".lstrip(".")
                nbytes = local_shard(tensor).numel() * tensor.element_size()
                weights.setdefault(id(tensor), Weight(where, tuple(tensor.shape), nbytes, tensor.requires_grad))
    layers = {id(module): (path, type(module).__name__) for path, module in modules if path}
    states = [root.state for root in roots if isinstance(root, torch.optim.Optimizer)]
    optimizer_bytes = storage_bytes(reachable(states)) if states else None
    return Anatomy(list(weights.values()), layers, optimizer_bytes, any(map(has_batch_norm, models)))


def batch_norms_of(model: torch.nn.Module) -> list[Any]:
    """One in eval mode goes by its stored statistics, and so does not count."""
    return [
        layer
        for layer in model.modules()
        if isinstance(layer, torch.nn.modules.batchnorm._BatchNorm) and layer.training
    ]


def has_batch_norm(model: torch.nn.Module) -> bool:
    return bool(batch_norms_of(model))


def settings_of(model: torch.nn.Module, but_for: str = "") -> list[object]:
    """The types of its modules, with their attributes and hyperparameters. Of the private ones only numbers count."""
    settings: list[object] = []
    for module in model.modules():
        hyperparameters = getattr(module, "hparams", None)
        attributes = {**vars(module), **(hyperparameters if isinstance(hyperparameters, dict) else {})}
        settings += [
            value
            for name, value in attributes.items()
            if name not in ("training", but_for) and (type(value) in (int, float) or not name.startswith("_"))
        ]
        settings.append(type(module))
    return settings
