"""The frameworks that the user's program has imported. It never imports one itself."""

import importlib
import sys
from collections.abc import Iterable, Mapping, Set, Sized
from typing import Any

from batchfit._backends.framework import Framework
from batchfit._backends.ready_made import from_iterable
from batchfit._core.errors import InputError
from batchfit._data.columns import as_arrays, count_rows, is_list_of_columns
from batchfit._data.data import Data, from_arrays
from batchfit._data.scan import Scan
from batchfit._trial.device import Device
from batchfit._trial.pipeline_state import save_pipeline
from batchfit._trial.snapshot import Saver, Snapshot

#: Each package, which names its folder here, and a class that its supported releases have.
#: Keras comes first, because its objects are also its backend's.
_PACKAGES = {"keras": "Layer", "torch": "Tensor", "tensorflow": "Variable", "jax": "Array"}
_NO_LOADERS = (str, bytes, tuple, list, range, Mapping, Set)


def loaded() -> list[Framework]:
    packages = [package for package, known_class in _PACKAGES.items() if hasattr(sys.modules.get(package), known_class)]
    return [importlib.import_module(f"batchfit._backends.{package}.framework").FRAMEWORK for package in packages]


def is_instance(value: object, module: str, name: str) -> bool:
    """A framework that was never imported has no instances."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def refuse_keras_2(model: object) -> None:
    packages = {kind.__module__.split(".")[0] for kind in type(model).__mro__}
    if "tf_keras" in packages:
        raise InputError(
            "This is a tf_keras (Keras 2) model, and batchfit needs Keras 3. Build it with `import keras`, without "
            "TF_USE_LEGACY_KERAS; or pass find_max_batch() a function step(batch_size) that calls its train_on_batch."
        )


def savers() -> list[Saver]:
    return [framework.saver for framework in loaded()]


def devices_in_use() -> list[Device]:
    return [device for framework in loaded() for device in framework.devices_in_use()]


def random_state_kept(source: object = None) -> Snapshot:
    """A block in which `source` may be read without changing what is drawn afterwards."""
    snapshot = Snapshot(savers())
    save_pipeline(source, snapshot)
    return snapshot


def batched(source: Any, scan: Scan | None = None) -> Data | None:
    """None for what is no framework's loader, pipeline or data set."""
    return next(filter(None, (framework.data(source, scan) for framework in loaded())), None)


def ready_made(source: Any, scan: Scan, reason: str | None = None) -> Data:
    """The `Data` of a source that keeps its batches as they are."""
    with random_state_kept(source) as snapshot:
        return from_iterable(source, scan, reason or f"a {type(source).__name__} has ready-made batches", snapshot)


def data_of(source: Any, scan: Scan | None = None) -> Data:
    """The `Data` of any source. Without a `scan` it has only a length, a batch size and a way to resize."""
    if data := batched(source, scan):
        return data
    if scan:
        is_other_loader = isinstance(source, Iterable) and not (
            isinstance(source, _NO_LOADERS) or hasattr(source, "shape")
        )
        return ready_made(source, scan) if is_other_loader else from_arrays(source, f"the {scan.what} data")
    if isinstance(source, tuple | dict) or (isinstance(source, list) and is_list_of_columns(source)):
        return Data(count_rows(as_arrays(source, "data"), "data"))
    return Data(len(source) if isinstance(source, Sized) else None)


def scanned(source: Any, scan: Scan, sample: Any = None) -> Data:
    """The `Data` with its longest rows, for which `sample` stands if the user has given one."""
    scan.needs_longest = sample is None
    data = data_of(source, scan)
    return data if sample is None else data.with_sample(sample)
