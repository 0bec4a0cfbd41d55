"""The attribute that a module or a datamodule builds its loaders from."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from batchfit._core.errors import InputError
from batchfit._trainers.lightning import internals
from batchfit._trainers.lightning.base import Trainer
from batchfit._trainers.overrides import LastingOverride, Override

#: For each object and attribute that batchfit has set: the user's own value, and the one that was set.
_users_values: weakref.WeakKeyDictionary[Any, dict[str, tuple[int, int]]] = weakref.WeakKeyDictionary()


class Attribute:
    """`batch_size` on the module, on the datamodule, or in the hparams of either."""

    def __init__(self, trainer: Trainer, name: str) -> None:
        self.name = name
        candidates = [owner for owner in (trainer.datamodule, trainer.lightning_module) if owner is not None]
        self._owners = [owner for owner in candidates if isinstance(self._read(owner), int)]

    def _read(self, owner: Any) -> Any:
        return getattr(owner, self.name, None) or owner.hparams.get(self.name)

    @property
    def value(self) -> int | None:
        return self._read(self._owners[0]) if self._owners else None

    @property
    def users_value(self) -> int | None:
        """What the rate was tuned for: a second fit must not take the first one's answer for that."""
        earlier = _users_values.get(self._owners[0], {}) if self._owners else {}
        original, written = earlier.get(self.name, (None, None))
        return original if written == self.value else self.value

    def _write(self, value: int) -> None:
        for owner in self._owners:
            if self.name in owner.hparams:
                owner.hparams[self.name] = value
            if hasattr(owner, self.name) and getattr(owner, self.name) != value:
                try:
                    setattr(owner, self.name, value)
                except AttributeError:
                    raise InputError(f"{type(owner).__name__}.{self.name} cannot be set. Give it a setter.") from None

    def set(self, value: int) -> None:
        if self._owners:
            _users_values.setdefault(self._owners[0], {})[self.name] = (self.users_value or value, value)
        self._write(value)
        for owner in self._owners:
            internals.set_initial_hparam(owner, self.name, value)

    @contextlib.contextmanager
    def at(self, value: int | None) -> Iterator[None]:
        before = self.value
        try:
            if value and before:
                self._write(value)
            yield
        finally:
            if value and before:
                self._write(before)


def saving_users_value(trainer: Trainer, name: str) -> Override:
    """The hparams hold the rate that the user wrote, so a checkpoint gets the batch size that goes with it.

    It lasts beyond the fit, and callbacks' hooks would miss a checkpoint of the weights alone.
    """
    return LastingOverride(trainer, "save_checkpoint", functools.partial(_save_users_value, trainer, name))


def _save_users_value(trainer: Trainer, name: str, save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    attribute = Attribute(trainer, name)
    with attribute.at(attribute.users_value):
        save(*args, **kwargs)


def others_with(trainer: Trainer, size: int) -> Iterator[Attribute]:
    """Attributes such as `val_batch_size`, that a loader of this size may be built from."""
    owners = [owner for owner in (trainer.datamodule, trainer.lightning_module) if owner is not None]
    names = {
        name for owner in owners for name in (*vars(owner), *vars(type(owner)), *owner.hparams) if isinstance(name, str)
    }
    candidates = (Attribute(trainer, name) for name in sorted(names) if "batch" in name.lower())
    return (candidate for candidate in candidates if candidate.value == size)
