"""Reads an attribute of an object of the user's, which may be of any kind."""

from typing import Any


def declared(value: Any, name: str, default: Any = None) -> Any:
    """Reads past `__getattr__`, which in a configuration may answer to any name, add it, or raise `KeyError`."""
    try:
        kind: Any = type(value)
        return kind.__getattribute__(value, name)
    except AttributeError:
        return default
