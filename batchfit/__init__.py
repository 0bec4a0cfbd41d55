"""Find the largest safe batch size, and the learning rate to go with it.

`find_max_batch()` is the one call. `batchfit.keras`, `batchfit.keras_tuner` and `batchfit.lightning` hold the
callbacks. `Guard` keeps a torch loop alive when memory runs out, and `map_batches()` does so for inference.
`explain()` and `watch()` say where the memory goes.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from batchfit._api.find import explain, find_max_batch
    from batchfit._api.guard import Guard
    from batchfit._api.helpers import rebatch, scale_learning_rate, watch
    from batchfit._api.mapping import map_batches
    from batchfit._core.errors import BatchFitError, BatchFitWarning, InputError, MemoryLeakWarning
    from batchfit._core.recovery import Recovery
    from batchfit._core.report import Estimate, Finding, NothingFitsError, Report, TensorInfo
    from batchfit._core.result import Result
    from batchfit._core.trial import Trial
    from batchfit._explain.leaks import Watcher
    from batchfit._trial.oom import is_oom

__version__ = "0.3.0"
__all__ = [
    "BatchFitError",
    "BatchFitWarning",
    "Estimate",
    "Finding",
    "Guard",
    "InputError",
    "MemoryLeakWarning",
    "NothingFitsError",
    "Recovery",
    "Report",
    "Result",
    "TensorInfo",
    "Trial",
    "Watcher",
    "explain",
    "find_max_batch",
    "is_oom",
    "map_batches",
    "rebatch",
    "scale_learning_rate",
    "watch",
]
_HOMES = (
    *("_core.errors", "_trial.oom", "_core.result", "_core.report", "_core.recovery"),
    *("_explain.leaks", "_api.helpers", "_api.mapping", "_api.find", "_api.guard"),
)


# Names load on first use, because every Lightning Trainer imports this package for its entry point.
def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'batchfit' has no attribute {name!r}")
    homes = (importlib.import_module(f"batchfit.{home}") for home in _HOMES)
    return next(getattr(home, name) for home in homes if hasattr(home, name))


def __dir__() -> list[str]:
    return sorted([*globals(), *__all__])
