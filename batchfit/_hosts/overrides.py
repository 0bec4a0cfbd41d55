"""Steps in where a trainer has no hook."""

from collections.abc import Callable
from typing import Any


class Override:
    """Replaces a method on one object, until `undo`."""

    def __init__(self, owner: Any, name: str, replacement: Callable[..., Any]) -> None:
        """`replacement` gets the original method first."""
        self._owner, self._name, self._replacement = owner, name, replacement
        self._original = getattr(owner, name)
        setattr(owner, name, self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._replacement(self._original, *args, **kwargs)

    def __reduce__(self) -> Any:
        """A copy of the owner gets its own method."""
        return getattr, (self._owner, self._name)

    def undo(self) -> None:
        vars(self._owner).pop(self._name, None)
