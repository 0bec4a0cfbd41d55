"""A loop's loaders: trial batches like theirs, and themselves at another size."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import optree
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from batchfit._backends import registry
from batchfit._backends.ready_made import size_of
from batchfit._backends.torch import checks
from batchfit._backends.torch import data as torch_data
from batchfit._backends.torch import loaders as resizing
from batchfit._core.errors import InputError
from batchfit._core.progress import Progress
from batchfit._data.data import Data, Harm, Mismatch, other_rows
from batchfit._data.rows import TWICE, Rows
from batchfit._data.scan import Scan
from batchfit._data.views import detached, view_of
from batchfit._trainers.lightning import internals, strategies
from batchfit._trainers.lightning.attribute import Attribute, others_with
from batchfit._trainers.lightning.base import Trainer
from batchfit._trainers.overrides import Override
from batchfit._trial.objects import reads_a_stream


def _is_loader(value: Any) -> bool:
    """Follows Lightning's rule: lists and dicts hold loaders, unless they hold numbers or text."""
    if not isinstance(value, list | tuple | dict):
        return True
    return all(isinstance(item, int | float | str) for item in (value.values() if isinstance(value, dict) else value))


def _flatten(loaded: Any) -> tuple[list[Any], Any, str | None]:
    collection, mode = internals.split_combined(loaded)
    return (*optree.tree_flatten(collection, is_leaf=_is_loader), mode)


def has_loaders(loaded: Any) -> bool:
    """A hook says with None or an empty list that there is nothing to validate on."""
    return not (loaded is None or (isinstance(loaded, list | tuple | dict) and not loaded))


def _collates(loader: Any) -> bool:
    return isinstance(loader, DataLoader) and loader.batch_sampler is not None


def _loses_what_is_drawn(loader: Any) -> bool:
    """Whether learning its size would take a batch off a stream for good."""
    return isinstance(loader, Iterator) or (
        not _collates(loader) and reads_a_stream(getattr(loader, "dataset", loader))
    )


def _size_of(loader: Any) -> int:
    if _collates(loader) and (size := resizing.batch_size_of(loader)):
        return size
    with registry.random_state_kept(loader):
        return len(next(iter(loader.batch_sampler))) if _collates(loader) else size_of(next(iter(loader)))


def limited(batches: float, limit: float) -> float:
    """What `limit_*_batches` leaves."""
    if isinstance(limit, int):
        return min(batches, limit)
    return batches if batches == math.inf else max(1, int(batches * limit))


class Loaders:
    """Sizes count the rows of the first loader. Any others keep their proportion to it."""

    def __init__(
        self, trainer: Trainer, stage: str, attribute: Attribute, progress: Progress, sample: Any = None
    ) -> None:
        """`attribute` is the one that the user named. The loaders may turn out to be built from another."""
        self._stage, self.attribute, self.source = stage, attribute, internals.DataSource(trainer, stage)
        self.is_hook, self.follows_attribute = self.source.is_hook, False
        with registry.random_state_kept(self.source.owner):
            self._load()
            if self.is_hook and not any(map(_loses_what_is_drawn, self._flat)):
                self._find_attribute(trainer)
        what = "training" if stage == "fit" else "validation"
        sample = sample if len(self._flat) == 1 else None
        self._sources = [self._read(loader, Scan(progress, what), sample) for loader in self._flat]
        self._sizes = [
            source.batch_size or _size_of(loader) for source, loader in zip(self._sources, self._flat, strict=True)
        ]
        self.user_size = self._sizes[0]
        #: Why they keep their own batches, if they must.
        self.fixed = (
            None if self.follows_attribute else next((data.fixed for data in self._sources if data.fixed), None)
        )
        self._shares = [_share_of(trainer, loader) for loader in self._flat]
        self.has_drawn_rows = any(source.replay is not None for source in self._sources)
        #: The rows of an epoch on one device, where a limit in batches is to mean the same rows at any size.
        self.row_limit: int | None = None
        self._value_in_the_fit: int | None = None

    def _load(self) -> None:
        with self.attribute.at(self.attribute.users_value):
            self.loaded, self._value_as_loaded = self.source.load(), self.attribute.value
        self._flat, self._structure, self._mode = _flatten(self.loaded)

    def _find_attribute(self, trainer: Trainer) -> None:
        with self.attribute.at(self._value_as_loaded):
            size = _size_of(self._flat[0])
        if self._value_as_loaded and self._size_at_another(self.attribute, self._value_as_loaded) not in (None, size):
            self.follows_attribute = True
            return
        for other in others_with(trainer, size):
            if other.name != self.attribute.name and self._size_at_another(other, size) not in (None, size):
                self.attribute, self.follows_attribute = other, True
                self._load()
                return

    def _size_at_another(self, attribute: Attribute, value: int) -> int | None:
        """None if the hook cannot work with another value."""
        with attribute.at(value // 2 if value >= 4 else 2 * value):
            try:
                return _size_of(_flatten(self.source.load())[0][0])
            except Exception:
                return None

    def _read(self, loader: Any, scan: Scan, sample: Any) -> Data:
        scan.must_resize = not self.follows_attribute
        if isinstance(loader, DataLoader):
            return torch_data.scanned(loader, scan, sample)
        scan.needs_longest = sample is None
        data = torch_data.ready_made(loader, scan)
        return (
            data if sample is None else dataclasses.replace(data, trial_rows=torch_data.from_sample(sample).trial_rows)
        )

    def attribute_value(self, size: int) -> int | None:
        """What the attribute is when batches have `size` rows; None if it has nothing to do with them."""
        if self._value_as_loaded and (self.follows_attribute or self._value_as_loaded == self.user_size):
            return max(1, round(size * self._value_as_loaded / self.user_size))
        return None

    def _sizes_at(self, size: int) -> list[int]:
        return [max(1, size * old // self.user_size) for old in self._sizes]

    def rows(self, devices: int) -> int | None:
        """The rows of an epoch on all devices. In training, those of the loader that runs out first."""
        counts = [
            int(source.rows * share * devices) * self.user_size // old
            for source, share, old in zip(self._sources, self._shares, self._sizes, strict=True)
            if source.rows
        ]
        return (min if self._stage == "fit" else max)(counts, default=None)

    def as_data(self, devices: int) -> Data:
        first, notes = self._sources[0], tuple(note for source in self._sources for note in source.notes)
        counted = first.rows_at_least and first.rows_at_least * devices
        facts = Data(self.rows(devices), self.user_size * devices, first.drop_last, counted, notes=notes)
        rows = [source.trial_rows for source in self._sources]
        trial_rows = Rows(
            self.batch,
            max((part.heavy_draws for part in rows), key=len),
            any(part.has_other_batches for part in rows),
            rows[0].unpadded if len(rows) == 1 else None,
            makes_twice=True,
        )
        return dataclasses.replace(
            facts,
            trial_rows=trial_rows,
            sample_rows=first.sample_rows,
            fixed=self.fixed,
            check=lambda size, exact: self._mismatch(size // devices, exact or self._stage != "fit"),
            source=[*self._flat, self.source.owner],
        )

    def _mismatch(self, size: int, exact: bool) -> Mismatch | None:
        sizes = self._sizes_at(size)
        for source, share, old, new in zip(self._sources, self._shares, self._sizes, sizes, strict=True):
            rows = math.ceil((source.rows or 0) * share)
            if exact and source.drop_last and rows % old != rows % new:
                return other_rows(size)
        if self.row_limit and exact and (len(sizes) > 1 or self.row_limit % size):
            return other_rows(size)
        if self._mode == "min_size" and self._cuts_one_short(size):
            return Mismatch(f"at {size:,} the loaders would not run out together")
        if not self.follows_attribute:
            return next(
                filter(None, (data.check(new, exact) for data, new in zip(self._sources, sizes, strict=True))), None
            )
        with registry.random_state_kept(self.source.owner), self.attribute.at(self.attribute_value(size)):
            try:
                rebuilt = _flatten(self.source.load())[0]
            except Exception as error:
                return Mismatch(f"at {size:,} the dataloader hook fails ({type(error).__name__})", Harm.FAILURE)
            found = (self._mismatch_of_rebuilt(place, new, sizes[place], exact) for place, new in enumerate(rebuilt))
            return next(filter(None, found), None)

    def _cuts_one_short(self, size: int) -> bool:
        """Sizes are whole numbers, so a small loader's share of a batch may not be kept."""
        user_steps, steps = min(self.batches(self.user_size)), min(self.batches(size))
        sizes = zip(self._sizes, self._sizes_at(size), strict=True)
        return any(user_steps * old - steps * new > max(old, new) for old, new in sizes)

    def _mismatch_of_rebuilt(self, place: int, rebuilt: Any, size: int, exact: bool) -> Mismatch | None:
        original, source = self._flat[place], self._sources[place]
        if not _collates(rebuilt):
            return checks.other_ready_made_epoch(original, rebuilt, self._sizes[place], size, exact)
        new = self._at_size(rebuilt, size)
        if source.fixed or checks.chooses_its_rows(original):
            return checks.mismatch(original, new, size, exact, None, source.replay is not None)
        return checks.other_epoch(original, new, size, exact) or source.check(size, exact)

    def batches(self, size: int) -> list[float]:
        """The number of batches in each loader, on one device."""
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

    def parts(self, size: int, draw: int) -> list[Any]:
        sizes = [2 * rows for rows in self._sizes_at(size // 2)] if draw == TWICE else self._sizes_at(size)
        return [source.batch(rows, draw) for source, rows in zip(self._sources, sizes, strict=True)]

    def batch(self, size: int, draw: int) -> Any:
        return self._structure.unflatten(self.parts(size, draw))

    def loaded_at(self, trainer: Trainer, size: int, load: Callable[[], Any] | None = None) -> Any:
        """`load` gives the user's loaders as they are now."""
        value = self.attribute_value(size) if self.follows_attribute else self._value_as_loaded
        is_set_by_user = self._stage == "fit" and self._value_in_the_fit not in (None, self.attribute.value)
        with self.attribute.at(None if is_set_by_user else value):
            flat, structure, mode = _flatten((load or self.source.load)())
        if len(flat) != len(self._flat) and size != self.user_size:
            raise InputError(f"The size was found for {len(self._flat)} loader(s), and now there are {len(flat)}.")
        for place, (seen, source, rows) in enumerate(
            zip(self._flat[: len(flat)], self._sources, self._sizes_at(size), strict=False)
        ):
            loader = self._with_drawn_rows(flat[place], seen, source)
            if size != self.user_size or self.follows_attribute:
                if self._stage == "fit" and _collates(loader) and not self.follows_attribute:
                    # One that is made anew may have another size by now, which keeps its proportion.
                    old = self._sizes[place]
                    rows = max(1, rows * (resizing.batch_size_of(loader) or old) // old)
                loader = self._at_size(loader, rows)
            flat[place] = _for_trainer(trainer, loader, flat[place])
        return internals.combine(trainer, structure.unflatten(flat), mode)

    def resize(self, trainer: Trainer, size: int) -> Override:
        """From now on the loop gets its loaders at `size`, each time that it asks for them."""
        self._value_in_the_fit = self.attribute.value
        return internals.DataSource(trainer, self._stage).pass_through(lambda load: self.loaded_at(trainer, size, load))

    def _with_drawn_rows(self, loader: Any, seen: Any, source: Data) -> Any:
        is_same = getattr(loader, "dataset", loader) is getattr(seen, "dataset", seen)
        if source.replay is None or not source.replay.has_rows or not (self.is_hook or is_same):
            return loader
        stands_for_the_loader = source.replay.dataset is seen
        return source.replay if stands_for_the_loader else view_of(loader, dataset=source.replay)

    def _at_size(self, loader: Any, size: int) -> Any:
        is_built_at_size = self.follows_attribute and len(self._flat) == 1 and self._stage == "fit"
        if is_built_at_size or not _collates(loader) or _size_of(loader) == size or resizing.why_fixed(loader):
            return loader
        return resizing.rebatch(loader, size)


def _for_trainer(trainer: Trainer, loader: Any, original: Any) -> Any:
    """A loader that Lightning will build again is handed over as a plain copy."""
    if loader is original or not isinstance(loader, DataLoader) or not internals.rebuilds(trainer, loader):
        return loader
    plain = detached(loader)
    internals.update_saved_arguments(plain, original)
    return plain


def _share_of(trainer: Trainer, loader: Any) -> float:
    """The share of a loader's rows that one rank sees."""
    is_split = isinstance(loader, DataLoader) and internals.adds_distributed_sampler(trainer, loader)
    return 1 / strategies.data_parallel_ranks(trainer) if is_split else 1
