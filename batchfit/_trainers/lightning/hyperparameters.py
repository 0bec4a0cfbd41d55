"""Gives the loggers the sizes and the learning rate that the run has."""

import argparse
import contextlib
from collections.abc import Callable, Mapping
from typing import Any

from batchfit._core.errors import warn
from batchfit._core.text import in_one_line
from batchfit._trainers.overrides import Override


def log_with_the_modules(logger: Any, ours: Mapping[str, float], until_teardown: contextlib.ExitStack) -> None:
    """In the same call as the module's own, since TensorBoard takes its columns from a run's first."""
    overrides = until_teardown.enter_context(contextlib.ExitStack())

    def log_hyperparams(log: Callable[..., None], params: Any, *args: Any, **kwargs: Any) -> None:
        overrides.close()
        own = vars(params) if isinstance(params, argparse.Namespace) else params or {}
        try:
            log({**own, **ours}, *args, **kwargs)
        except Exception as error:  # MLflow refuses a new value, as when a run resumes on a smaller GPU
            log(params, *args, **kwargs)
            warn(f"{type(logger).__name__} did not take batchfit's hyperparameters: {in_one_line(error):.200}")

    def save(original: Callable[[], None]) -> None:
        logger.log_hyperparams({})  # the module has none
        original()

    overrides.enter_context(Override(logger, "log_hyperparams", log_hyperparams))
    overrides.enter_context(Override(logger, "save", save))
