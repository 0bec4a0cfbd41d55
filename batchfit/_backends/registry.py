"""Finds the frameworks that the user's program has imported, and never imports one itself."""

from __future__ import annotations

import sys

from batchfit._backends.framework import Framework
from batchfit._trial.snapshot import Saver
from batchfit._trial.workload import Device


def loaded() -> list[Framework]:
    found: list[Framework] = []
    if "torch" in sys.modules:
        from batchfit._backends.torch.framework import Torch

        found.append(Torch())
    if "tensorflow" in sys.modules:
        from batchfit._backends.tensorflow.framework import TensorFlow

        found.append(TensorFlow())
    if "jax" in sys.modules:
        from batchfit._backends.jax.framework import Jax

        found.append(Jax())
    return found


def savers() -> list[Saver]:
    return [framework.saver for framework in loaded()]


def devices_in_use() -> list[Device]:
    return [device for framework in loaded() for device in framework.devices_in_use()]
