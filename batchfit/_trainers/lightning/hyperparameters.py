"""Gives the loggers the sizes and the learning rate that the run has."""

import argparse
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from batchfit._core.errors import warn
from batchfit._core.text import in_one_line
from batchfit._trainers.overrides import Override


class Hyperparameters:
    """They go with the user's first call of `log_hyperparams`, from which TensorBoard takes its columns."""

    def __init__(self, loggers: Sequence[Any], ours: Mapping[str, float]) -> None:
        self._ours = ours
        self._waiting = {
            id(logger): (logger, Override(logger, "log_hyperparams", functools.partial(self._log, logger)))
            for logger in loggers
        }
        for logger in loggers:
            if isinstance(getattr(logger, "hparams", None), dict):  # TensorBoard's writes its file only once
                logger.hparams.update(ours)

    def _log(self, logger: Any, log: Callable[..., None], params: Any, *args: Any, **kwargs: Any) -> None:
        self._waiting.pop(id(logger))[1].undo()
        logged = vars(params) if isinstance(params, argparse.Namespace) else params or {}
        try:
            log({**logged, **self._ours}, *args, **kwargs)
        except Exception as error:  # MLflow refuses a new value, as when a run resumes on a smaller GPU
            log(params, *args, **kwargs)
            warn(f"{type(logger).__name__} did not take batchfit's hyperparameters: {in_one_line(error):.200}")

    def log_if_the_user_has_not(self) -> None:
        for logger, _ in list(self._waiting.values()):
            logger.log_hyperparams({})

    def close(self) -> None:
        for _, override in self._waiting.values():
            override.undo()
