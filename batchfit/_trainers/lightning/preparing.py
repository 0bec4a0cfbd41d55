"""The hooks that prepare a step when training starts, which is after the search.

The module's own are run for the trials, and undone. Those of callbacks are run too, but only if the search fails
without them, since a trial must not be seen by loggers, checkpoints or counters.
"""

from typing import Any

START_HOOKS = ("on_fit_start", "on_train_start", "on_train_epoch_start")
_HOOKS = ("setup", *START_HOOKS, "on_train_batch_start")
_LIBRARY_MODULES = ("lightning.", "pytorch_lightning.", "batchfit.")


def _is_users(callback: Any, hook: str) -> bool:
    return not getattr(type(callback), hook).__module__.startswith(_LIBRARY_MODULES)


def may_prepare(callback: Any) -> bool:
    return any(_is_users(callback, hook) for hook in _HOOKS)


def call(callbacks: list[Any], hook: str, *arguments: Any) -> None:
    """Calls the user's hooks through their classes, since trials have muted the objects."""
    for callback in callbacks:
        if _is_users(callback, hook):
            getattr(type(callback), hook)(callback, *arguments)
