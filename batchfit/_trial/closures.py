"""The variables outside a function that it uses, and the code inside it."""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any


def plain_function(wrapped: Any) -> Any:
    while (
        inner := getattr(wrapped, "func", None)
        or getattr(wrapped, "python_function", None)
        or getattr(wrapped, "__wrapped__", None)
    ):
        wrapped = inner
    return wrapped


def outer_variables(wrapped: Any) -> Iterator[tuple[Any, Callable[[Any], None]]]:
    """What a function's outer variables refer to, and how to rebind each."""
    function = plain_function(wrapped)
    for cell in getattr(function, "__closure__", None) or ():
        with contextlib.suppress(ValueError):  # not assigned yet
            yield cell.cell_contents, functools.partial(setattr, cell, "cell_contents")
    used = _names_in(code) if isinstance(code := getattr(function, "__code__", None), types.CodeType) else ()
    attributes = getattr(getattr(function, "__self__", None), "__dict__", {})
    for space in (getattr(function, "__globals__", {}), attributes):
        yield from ((space[name], functools.partial(space.__setitem__, name)) for name in used if name in space)


@functools.lru_cache
def _names_in(code: types.CodeType) -> list[str]:
    return sorted({name for inner in code_in(code) for name in inner.co_names})


def code_in(code: types.CodeType) -> Iterator[types.CodeType]:
    """The code itself, and that of the functions and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        yield from code_in(constant) if isinstance(constant, types.CodeType) else ()
