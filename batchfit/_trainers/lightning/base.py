"""Lightning's classes, for both of its namespaces, which are separate copies. Either accepts this `Callback`."""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

from batchfit._core.errors import needs_extra

if TYPE_CHECKING:
    from lightning.pytorch import Callback as Callback
    from lightning.pytorch import LightningModule as LightningModule
    from lightning.pytorch import Trainer as Trainer
else:
    _installed = [
        name for name in ("lightning.pytorch", "pytorch_lightning") if importlib.util.find_spec(name.split(".")[0])
    ]
    with needs_extra("batchfit.lightning", "lightning", "lightning"):
        _bases = tuple(importlib.import_module(name).Callback for name in _installed or ["lightning.pytorch"])
    Callback = type("Callback", _bases, {"__module__": __name__})
    LightningModule = Trainer = Any
