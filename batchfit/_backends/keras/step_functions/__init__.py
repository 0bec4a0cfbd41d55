"""Keras's train, test and predict functions on each backend: a whole batch, a part, and the way back after an error."""

import importlib
from collections.abc import Callable
from typing import Any

import keras

from batchfit._backends.keras.step_functions.base import StepFunction


def step_function(model: keras.Model, kind: str, original: Callable[..., Any] | None = None) -> StepFunction:
    return importlib.import_module(f"{__name__}.{keras.backend.backend()}").Function(model, kind, original)
