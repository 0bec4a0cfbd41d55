"""A loop's loaders: trial batches like theirs, and themselves at another size."""

import contextlib
import dataclasses
import math
import weakref
from collections.abc import Iterator
from typing import Any

import optree
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from batchfit._backends import registry
from batchfit._backends.torch import data as torch_data
from batchfit._backends.torch import loaders as resizing
from batchfit._core.errors import InputError
from batchfit._core.progress import Progress
from batchfit._data import batches
from batchfit._data.data import Data
from batchfit._hosts.lightning import internals

#: For each object whose attribute batchfit has set: the user's own value, and the one that was set.
_own_values: weakref.WeakKeyDictionary[Any, tuple[int, int]] = weakref.WeakKeyDictionary()


class Attribute:
    """`batch_size` on the module, on the datamodule, or in the hparams of either."""

    def __init__(self, trainer: Any, name: str) -> None:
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
        own, written = _own_values.get(self._owners[0], (None, None)) if self._owners else (None, None)
        return own if written == self.value else self.value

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
            _own_values[self._owners[0]] = (self.users_value or value, value)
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


def _holds_loaders(value: Any) -> bool:
    return any(isinstance(leaf, DataLoader) for leaf in batches.leaves(value))


def _is_loader(value: Any) -> bool:
    """Lists and dicts hold loaders, unless they are lists of batches."""
    if isinstance(value, list | tuple) and value:
        return not all(map(_holds_loaders, value))
    return not isinstance(value, dict)


def _flatten(loaded: Any) -> tuple[list[Any], Any, str | None]:
    collection, mode = internals.split_combined(loaded)
    return (*optree.tree_flatten(collection, is_leaf=_is_loader), mode)


def _collates(loader: Any) -> bool:
    return isinstance(loader, DataLoader) and loader.batch_sampler is not None


def _first_batch(loader: Any) -> Any:
    if isinstance(loader, Iterator):
        raise InputError(
            f"The data is a {type(loader).__name__} of ready-made batches, which cannot be resized. "
            "Yield single rows from an IterableDataset, and put a DataLoader around it."
        )
    with registry.random_state_kept():
        return next(iter(loader))


def _size_of(loader: Any) -> int:
    if not _collates(loader):
        return batches.rows_in(_first_batch(loader))
    return resizing.batch_size_of(loader) or len(_first_batch(loader.batch_sampler))


class Loaders:
    """Sizes count the rows of the first loader. Any others keep their proportion to it."""

    def __init__(self, trainer: Any, stage: str, attribute: Attribute, progress: Progress, sample: Any = None) -> None:
        self._stage, self._attribute, source = stage, attribute, internals.DataSource(trainer, stage)
        self._is_hook = source.is_hook
        with registry.random_state_kept(), attribute.at(attribute.users_value):
            self.loaded = source.load()
            self._flat, self._structure, self._mode = _flatten(self.loaded)
            self._sizes = [_size_of(loader) for loader in self._flat]
            self.own_size, self._own_value = self._sizes[0], attribute.value
            self.follows_attribute = False
            if source.is_hook and self._own_value:
                probe = self._own_value // 2 if self._own_value >= 4 else 2 * self._own_value
                with attribute.at(probe):
                    self.follows_attribute = _size_of(_flatten(source.load())[0][0]) != self.own_size
        what = "training" if stage == "fit" else "validation"
        sample = sample if len(self._flat) == 1 else None
        self._sources = [
            torch_data.scanned(loader, what, progress, sample)
            if _collates(loader)
            else torch_data.from_sample(_first_batch(loader) if sample is None else sample)
            for loader in self._flat
        ]
        self._shares = [_share_of(trainer, loader) for loader in self._flat]
        self.has_drawn_rows = any(source.replay is not None for source in self._sources)
        #: The rows of an epoch on one device, where a limit in batches is to mean the same rows at any size.
        self.row_limit: int | None = None

    def require_resizable(self) -> None:
        if self.follows_attribute:
            return
        for loader in self._flat:
            if not isinstance(loader, DataLoader):
                raise InputError(
                    f"The data is a {type(loader).__name__} of ready-made batches, which cannot be resized. Pass a "
                    f"DataLoader, or build it in a dataloader hook from a `{self._attribute.name}` attribute."
                )
            resizing.rebatch(loader, 2)

    def require_attribute_to_work(self) -> None:
        if self._is_hook and self._own_value and not self.follows_attribute:
            name = self._attribute.name
            raise InputError(
                f"`{name}` is {self._own_value}, but the loader ignores it: its batches have {self.own_size} rows "
                f"whatever it is set to. "
                f"Build the loader in the dataloader hook, with batch_size=self.{name}, or remove the attribute."
            )

    def attribute_value(self, size: int) -> int | None:
        """What the attribute is when batches have `size` rows; None if it has nothing to do with them."""
        if self._own_value and (self.follows_attribute or self._own_value == self.own_size):
            return max(1, round(size * self._own_value / self.own_size))
        return None

    def _sizes_at(self, size: int) -> list[int]:
        return [max(1, size * own // self.own_size) for own in self._sizes]

    def rows(self, devices: int) -> int | None:
        """For all devices, of the loader that runs out first."""
        counts = [
            int(source.rows * share * devices) * self.own_size // own
            for source, share, own in zip(self._sources, self._shares, self._sizes, strict=True)
            if source.rows
        ]
        return (min if self._stage == "fit" else max)(counts, default=None)

    def as_data(self, devices: int) -> Data:
        first, notes = self._sources[0], tuple(note for source in self._sources for note in source.notes)
        counted = first.rows_at_least and first.rows_at_least * devices
        facts = Data(self.rows(devices), self.own_size * devices, first.drop_last, counted, notes=notes)
        return dataclasses.replace(facts, collate=self.batch, sample_rows=first.sample_rows)

    def batches(self, size: int) -> list[float]:
        """For each loader, on one device."""
        return [
            (math.floor if source.drop_last else math.ceil)(math.ceil(source.rows * share) / rows)
            if source.rows
            else math.inf
            for source, share, rows in zip(self._sources, self._shares, self._sizes_at(size), strict=True)
        ]

    def batches_per_epoch(self, size: int) -> float:
        return (min if self._mode == "min_size" else max)(self.batches(size))

    def stand_ins(self, size: int) -> Any:
        """Loaders that are as long as a rank's would be at `size`, for code that sizes a schedule by `len`."""
        loaders = []
        for loader, source, share, rows in zip(
            self._flat, self._sources, self._shares, self._sizes_at(size), strict=True
        ):
            if source.rows and _collates(loader) and not isinstance(loader.dataset, IterableDataset):
                sampler = BatchSampler(range(math.ceil(source.rows * share)), rows, source.drop_last)
                loader = resizing.changed(loader, batch_sampler=sampler, batch_size=rows)
            loaders.append(loader)
        return self._structure.unflatten(loaders)

    def parts(self, size: int) -> list[Any]:
        return [source.batch(rows) for source, rows in zip(self._sources, self._sizes_at(size), strict=True)]

    def batch(self, size: int) -> Any:
        return self._structure.unflatten(self.parts(size))

    def resize(self, trainer: Any, size: int) -> internals.Override:
        """From now on the loop gets its loaders at `size`, each time that it asks for them."""

        def resized(loaded: Any) -> Any:
            flat, structure, mode = _flatten(loaded)
            if len(flat) != len(self._flat):
                raise InputError(f"The size was found for {len(self._flat)} loader(s), and now there are {len(flat)}.")
            loaders = map(self._resized, flat, self._flat, self._sources, self._sizes_at(size))
            return internals.combine(trainer, structure.unflatten(list(loaders)), mode)

        return internals.DataSource(trainer, self._stage).pass_through(resized)

    def _resized(self, loader: Any, seen: Any, source: Data, size: int) -> Any:
        original = loader
        if source.replay is not None and source.replay.has_rows and (self._is_hook or loader.dataset is seen.dataset):
            loader = resizing.changed(loader, dataset=source.replay)
        built_at_size = self.follows_attribute and self.attribute_value(size) == self._attribute.value
        if not (built_at_size and len(self._flat) == 1) and _size_of(loader) != size:
            loader = resizing.rebatch(loader, size)
        if loader is not original:
            internals.update_saved_arguments(loader, original)
        return loader


def _share_of(trainer: Any, loader: Any) -> float:
    """The share of a loader's rows that one rank sees."""
    is_split = isinstance(loader, DataLoader) and internals.adds_distributed_sampler(trainer, loader)
    return 1 / trainer.world_size if is_split else 1
