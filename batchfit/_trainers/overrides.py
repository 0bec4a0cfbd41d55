"""Steps in where a trainer has no hook."""

from collections.abc import Callable
from typing import Any, Self


class Override:
    """Replaces a method on one object, until `undo` or the end of a `with` block."""

    def __init__(self, owner: Any, name: str, replacement: Callable[..., Any]) -> None:
        """`replacement` gets the original method first."""
        self._owner, self._name, self._replacement = owner, name, replacement
        self.original, self._was_set = getattr(owner, name), name in vars(owner)
        setattr(owner, name, self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._replacement(self.original, *args, **kwargs)

    def undo(self) -> None:
        if vars(self._owner).get(self._name) is not self:
            return
        del vars(self._owner)[self._name]
        if self._was_set:
            vars(self._owner)[self._name] = self.original

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    def __reduce__(self) -> Any:
        """A copy of the owner gets its own method."""
        return getattr, (self._owner, self._name)


class LastingOverride(Override):
    """A copy of the owner keeps it, as a trainer does that is sent to another process. `replacement` must pickle."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        original = self.original if self._was_set else getattr(type(self._owner), self._name).__get__(self._owner)
        return self._replacement(original, *args, **kwargs)

    def __reduce__(self) -> Any:
        # A bound method is pickled as its name, under which the copy would find this object.
        return object.__new__, (type(self),), vars(self) | ({} if self._was_set else {"original": None})
