"""A callback that both of Lightning's namespaces accept. They are separate copies of every class."""

import importlib
import importlib.util
from typing import TYPE_CHECKING

from batchfit._core.errors import needs_extra

if TYPE_CHECKING:
    from lightning.pytorch import Callback as Callback
else:
    _installed = [
        name for name in ("lightning.pytorch", "pytorch_lightning") if importlib.util.find_spec(name.split(".")[0])
    ]
    with needs_extra("batchfit.lightning", "lightning", "lightning"):
        _bases = tuple(importlib.import_module(name).Callback for name in _installed or ["lightning.pytorch"])
    Callback = type("Callback", _bases, {"__module__": __name__})
