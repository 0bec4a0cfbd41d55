"""Reads callbacks and hooks for code that would undo a plan. No trial may run a callback, and some act only late."""

import dis
import itertools
import types
from collections.abc import Iterable, Iterator

from batchfit._core.attributes import declared
from batchfit._plan.run import ASSIGNS_RATE, StepFacts
from batchfit._trial.closures import code_in, outer_variables

#: What their own classes do is known.
_LIBRARIES = ("batchfit", "keras", "lightning", "pytorch_lightning", "torch", "transformers")
#: A rate that is set here is the one that gets scaled.
_BEFORE_SCALING = ("__init__", "configure_optimizers", "compile")
_DEEPEST = 2


def _functions_of(value: object, depth: int = 0) -> Iterator[types.FunctionType]:
    """An object's methods, the functions that it was given, and those that they name."""
    function = declared(value, "__func__", value)
    if isinstance(function, types.FunctionType):
        if (function.__module__ or "").split(".")[0] not in _LIBRARIES and function.__name__ not in _BEFORE_SCALING:
            yield function
            for named, _ in outer_variables(function) if depth < _DEEPEST else ():
                yield from _functions_of(named, depth + 1)
    elif not depth:
        for members in (getattr(value, "__dict__", {}), *map(vars, type(value).__mro__)):
            for member in list(members.values()):
                yield from _functions_of(member, 1)


def _assigns_rate(code: types.CodeType) -> bool:
    if "lr_factor" in code.co_names or {"param_groups", "learning_rate"}.isdisjoint(code.co_names):
        return False
    for before, step in itertools.pairwise(dis.get_instructions(code)):
        sets_group_rate = "param_groups" in code.co_names and before.argval == "lr" and step.opname == "STORE_SUBSCR"
        is_stored = step.opname == "STORE_ATTR" and step.argval == "learning_rate" and before.argval != "self"
        if sets_group_rate or is_stored or (before.argval, step.argval) == ("learning_rate", "assign"):
            return True
    return "param_groups" in code.co_names and "update" in code.co_names and ("lr",) in code.co_consts


def _sets_accumulation(code: types.CodeType) -> bool:
    steps = dis.get_instructions(code) if "accumulate_grad_batches" in code.co_names else ()
    return any(step.opname == "STORE_ATTR" and step.argval == "accumulate_grad_batches" for step in steps)


def facts_from(owners: Iterable[object]) -> StepFacts:
    codes = [code for owner in owners for function in _functions_of(owner) for code in code_in(function.__code__)]
    if any(map(_assigns_rate, codes)):
        return ASSIGNS_RATE
    return StepFacts("your code sets the accumulation" if any(map(_sets_accumulation, codes)) else None)
