"""The frameworks that the calls can meet."""

from __future__ import annotations

import sys

from batchfit._backends import registry
from batchfit._backends.framework import Framework


def frameworks() -> list[Framework]:
    """Keras comes first, because its objects are also its backend's."""
    if "keras" not in sys.modules:
        return registry.loaded()
    from batchfit._backends.keras.framework import Keras

    return [Keras(), *registry.loaded()]


def is_instance(value: object, module: str, name: str) -> bool:
    """A framework that was never imported has no instances."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))
