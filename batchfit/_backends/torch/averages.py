"""Finds what a torch run averages over its steps: BatchNorm's statistics, and averaged weights."""

import contextlib
import math
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.optim.swa_utils import AveragedModel

from batchfit._plan.run import MovingAverage

#: Averages of the user's own move in hooks that trials do not run, so they are known by the names of their settings.
_DECAY_NAME = re.compile(r"^_?decay$|(^|_)ema(_|$)")
_AVERAGING_CLASS, _ITS_DECAY_NAMES = re.compile("EMA|Ema|Averag"), ("beta", "momentum")
_INTERVAL_NAMES = ("update_every_n_steps", "update_every")
_LEAST_DECAY = 0.9


def moving_averages(model: torch.nn.Module, beside: Iterable[Any]) -> tuple[MovingAverage, ...]:
    """`beside` are the other objects of the run, such as callbacks and optimizers."""
    found = [
        MovingAverage(
            f"{name} ({type(layer).__name__})",
            1 - layer.momentum,
            "momentum",
            is_set_by_new_share=True,
            follows_batches=True,
        )
        for name, layer in model.named_modules()
        if layer.training and getattr(layer, "track_running_stats", False) and getattr(layer, "momentum", None)
    ]
    for owner in (model, *beside):
        interval = next((int(value) for name in _INTERVAL_NAMES if (value := _attributes(owner).get(name))), 1)
        children = owner.modules() if isinstance(owner, torch.nn.Module) else ()
        for holder in (owner, *_attributes(owner).values(), *children):
            name = type(owner if isinstance(holder, dict) else holder).__name__
            found += [MovingAverage(name, decay, setting, interval=interval) for setting, decay in _decays(holder)]
    return tuple(dict.fromkeys(found))


def _attributes(holder: Any) -> Any:
    return holder if isinstance(holder, dict) else getattr(holder, "__dict__", {})


def _decays(holder: Any) -> Iterator[tuple[str, float]]:
    if isinstance(holder, AveragedModel):
        with contextlib.suppress(Exception):  # a function of the user's that needs real weights
            # An equal average of all steps keeps more and more, and has nothing to settle.
            if math.isclose(decay := _share_kept(holder, 10**5), _share_kept(holder, 10**6)) and 0 < decay < 1:
                yield "decay", decay
    averages = _AVERAGING_CLASS.search(type(holder).__name__)
    for name, value in _attributes(holder).items():
        is_decay = isinstance(value, float) and _LEAST_DECAY <= value < 1 and isinstance(name, str)
        if is_decay and (_DECAY_NAME.search(name) or (averages and name in _ITS_DECAY_NAMES)):
            yield name, value


def _share_kept(model: torch.nn.Module, steps: int) -> float:
    """Averages a 1 with a 0."""
    old, new, count = (torch.from_numpy(np.array(value)) for value in ([1.0], [0.0], steps))
    if model.multi_avg_fn:
        model.multi_avg_fn([old], [new], count)
    elif model.avg_fn:
        old = model.avg_fn(old, new, count)
    return old.item()
