"""Checks what users have stored, before any of it is used."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

from batchfit._core.errors import BatchFitError, InputError


@contextlib.contextmanager
def reading(what: str, fix: str) -> Iterator[None]:
    """Inside, a field that is missing or makes no sense is reported as damage."""
    try:
        yield
    except BatchFitError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        problem = f"it has no {error}" if isinstance(error, KeyError) else str(error)
        raise InputError(f"{what} is damaged: {problem}. {fix}") from None


def as_fields(stored: object) -> dict[str, Any]:
    if not isinstance(stored, Mapping):
        raise TypeError(f"it is a {type(stored).__name__}, not a dict")
    return dict(stored)


def require_counts(fields: Mapping[str, Any], *names: str, least: int = 1, may_be_none: bool = False) -> None:
    for name in names:
        value: Any = fields.get(name) if may_be_none else fields[name]
        is_count = hasattr(value, "__index__") and not isinstance(value, bool) and value >= least
        if not (is_count or (may_be_none and value is None)):
            raise ValueError(f"{name} is {value!r}, not a whole number of {least} or more")


def require_factor(fields: Mapping[str, Any], name: str) -> None:
    if not (isinstance(value := fields[name], int | float) and 0 < value < math.inf):
        raise ValueError(f"{name} is {value!r}, not a positive number")
