"""Finds the hooks that take memory when training starts, which is after the search.

Trials must not be seen by loggers, checkpoints or counters, so a hook is run ahead of time only if its code
shows that it makes tensors, or sets something that the step may need.
"""

import dis
import inspect
import itertools
from collections.abc import Iterator
from types import CodeType
from typing import Any

START_HOOKS = ("on_fit_start", "on_train_start", "on_train_epoch_start")
_COPIES = {"deepcopy", "clone", "AveragedModel"}
_FILLS = {"zeros", "zeros_like", "ones", "ones_like", "empty", "empty_like", "full", "randn", "rand"}
_MAKES = _COPIES | _FILLS | {"cuda"}
_LATE_HOOKS = ("on_train_end", "on_fit_end", "teardown", "state_dict", "on_save_checkpoint")


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)


def _is_lightnings(function: Any) -> bool:
    return function.__module__.startswith(("lightning.", "pytorch_lightning.", "batchfit."))


def _is_users(callback: Any, hook: str) -> bool:
    return not _is_lightnings(getattr(type(callback), hook))


def _mentions(callback: Any, words: set[str]) -> bool:
    """Of Lightning's own callbacks only those that average weights count; a subclass is judged by its own code."""
    averages = any("WeightAveraging" in kind.__name__ for kind in type(callback).__mro__)
    methods = inspect.getmembers_static(type(callback), inspect.isfunction)
    own = [inspect.unwrap(method) for name, method in methods if name not in _LATE_HOOKS and not _is_lightnings(method)]
    return averages or any(not words.isdisjoint(_names(method.__code__)) for method in own)


def makes_tensors(callback: Any) -> bool:
    return _mentions(callback, _MAKES)


def copies_weights(callback: Any) -> bool:
    return _mentions(callback, _COPIES)


def prepares_the_step(module: Any, hook: str) -> bool:
    """Whether a module's hook sets attributes or moves tensors, rather than only logging."""
    code = inspect.unwrap(getattr(type(module), hook)).__code__
    sets_attributes = any(instruction.opname == "STORE_ATTR" for instruction in dis.get_instructions(code))
    helpers = {name for name in _names(code) if inspect.isfunction(vars(type(module)).get(name))}
    return sets_attributes or bool(helpers) or not (_MAKES | {"to", "register_buffer"}).isdisjoint(_names(code))


def _sets_on_the_module(callback: Any, hook: str) -> bool:
    """As a callback that anneals a weight of the loss does."""
    code = inspect.unwrap(getattr(type(callback), hook)).__code__
    pairs = itertools.pairwise(dis.get_instructions(code))
    return any(now.opname == "STORE_ATTR" and before.argval in code.co_varnames[2:3] for before, now in pairs)


def is_needed(callback: Any, hook: str) -> bool:
    if not _is_users(callback, hook):
        return False
    return _sets_on_the_module(callback, hook) or (hook in START_HOOKS[:2] and makes_tensors(callback))


def takes_part(callback: Any) -> bool:
    return makes_tensors(callback) or any(is_needed(callback, hook) for hook in (*START_HOOKS, "on_train_batch_start"))
