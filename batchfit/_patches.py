"""Adds batchfit to the trainers of an unedited script, as it imports them."""

import contextlib
import inspect
import os
from collections.abc import Callable
from typing import Any

import wrapt

from batchfit import _dry_run
from batchfit._command import dry_run
from batchfit._core.errors import InputError

Method = Callable[..., Any]
_NO_SEARCH = "batchfit: the first fit has no search, as under fast_dev_run, so there is nothing to report."


class Patches:
    def __init__(self, options: dict[str, Any]) -> None:
        self._options, self.has_seen_a_fit = options, False
        self._wrap("keras", "Model.fit", self._keras_fit)
        for namespace in ("lightning.pytorch", "pytorch_lightning"):
            self._wrap(f"{namespace}.trainer.trainer", "Trainer.fit", self._lightning_fit)
            if dry_run():  # the real run would refuse to start beside the config file of this one
                self._wrap(f"{namespace}.cli", "SaveConfigCallback.setup", lambda *_: None)
        self._wrap("transformers.trainer", "Trainer.train", self._train)
        for method in ("evaluate", "predict"):
            self._wrap("transformers.trainer", f"Trainer.{method}", self._attached)
        if dry_run():
            os.environ.update(_dry_run.passed_on(os.environ))
            self._wrap("subprocess", "Popen.__init__", self._popen)

    def _popen(self, start: Method, _: object, args: Any, kwargs: Any) -> None:
        environment = kwargs.get("env")
        start(*args, **kwargs if environment is None else kwargs | {"env": _dry_run.passed_on(environment)})

    def _wrap(self, module: str, method: str, wrapper: Method) -> None:
        wrapt.register_post_import_hook(lambda loaded: wrapt.wrap_function_wrapper(loaded, method, wrapper), module)

    def _fit(self, start: Callable[[], Any]) -> Any:
        self.has_seen_a_fit = True
        outcome = start()
        if dry_run():  # a search would have ended the process
            _dry_run.say(_NO_SEARCH, "stderr")
            _dry_run.end(1)
        return outcome

    def _keras_fit(self, fit: Method, model: Any, args: Any, kwargs: Any) -> Any:
        import keras

        from batchfit.keras import BatchFit

        call = inspect.signature(fit).bind(*args, **kwargs)
        given: Any = call.arguments.get("callbacks")
        is_wrapped = isinstance(given, keras.callbacks.CallbackList)
        callbacks = given.callbacks if is_wrapped else keras.tree.flatten(given or [])
        with contextlib.ExitStack() as stack:
            if not any(isinstance(callback, BatchFit) for callback in callbacks):
                callbacks.insert(0, added := BatchFit(**self._options))
                stack.callback(callbacks.remove, added)
                added.set_model(model)
                call.arguments["callbacks"] = given if is_wrapped else callbacks
            return self._fit(lambda: fit(*call.args, **call.kwargs))

    def _lightning_fit(self, fit: Method, trainer: Any, args: Any, kwargs: Any) -> Any:
        """The entry point has added the callback, as it does in the ranks that Lightning starts."""
        from batchfit._trainers.lightning import callback, internals

        if not any(isinstance(one, callback.Sizing) for one in trainer.callbacks):
            raise InputError(
                "The Trainer lacks the callback that batchfit's entry point adds. Install batchfit with pip, or, if "
                "the script replaces trainer.callbacks, add batchfit.lightning.BatchFit() there."
            )
        if dry_run():  # a logger starts a run, or clears the folder of an earlier one, before the search
            trainer.loggers = [internals.part(trainer, "loggers.logger").DummyLogger() for _ in trainer.loggers]
        return self._fit(lambda: fit(*args, **kwargs))

    def _train(self, train: Method, trainer: Any, args: Any, kwargs: Any) -> Any:
        from batchfit._trainers.transformers.adapter import reading_marked_states

        with reading_marked_states():
            return self._fit(lambda: self._attached(train, trainer, args, kwargs))

    def _attached(self, method: Method, trainer: Any, args: Any, kwargs: Any) -> Any:
        """Attaches batchfit for this call alone, so that the script can still attach by itself later."""
        from batchfit._trainers.transformers.finder import is_attached
        from batchfit.transformers import attach

        with contextlib.ExitStack() as stack:
            if not is_attached(trainer):
                stack.callback(attach(trainer, **self._options).detach)
            return method(*args, **kwargs)
