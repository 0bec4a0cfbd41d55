"""The trainer's own loaders, and how long its run is."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import transformers
from torch.utils.data import IterableDataset

from batchfit._backends import registry
from batchfit._backends.torch import checks, loaders
from batchfit._backends.torch.collating import from_places
from batchfit._core.progress import Progress
from batchfit._data import rows
from batchfit._data.batches import are_equal, take_rows
from batchfit._data.data import Data, Harm, Mismatch
from batchfit._data.scan import Scan
from batchfit._plan.pace import Pace
from batchfit._plan.run import Length, Run, Sizes
from batchfit._recovery.intact import fresh
from batchfit._trainers.transformers import internals

GENERATES = "the trainer makes its batches out of the loader's, as one that generates them does"


def prompts_of(trainer: transformers.Trainer) -> tuple[Any, int | None] | None:
    """The loader's first batch and its length, if the model cannot take that batch as it is."""
    if not internals.prepares_its_own_inputs(trainer):
        return None
    with internals.with_plain_loaders(trainer), registry.random_state_kept():
        loader = trainer.get_train_dataloader()
    if isinstance(loader.dataset, IterableDataset):  # to look at a batch might use it up
        return (None, None) if hasattr(trainer.args, "steps_per_generation") else None
    with registry.random_state_kept(loader):
        batch = next(iter(loader))
    return None if isinstance(batch, Mapping) else (batch, len(loader))


def generated_data(trainer: transformers.Trainer, batches: int | None, batch: Callable[[], Any]) -> Data:
    size, devices = trainer.args.per_device_train_batch_size, trainer.args.world_size
    trial_rows = rows.Rows(lambda *_: fresh(batch()))
    return Data(batches and batches * size, size * devices, trial_rows=trial_rows, fixed=GENERATES)


def training_data(trainer: transformers.Trainer, progress: Progress, sample: Any, keeps_the_recipe: bool) -> Data:
    user_size, accumulation = internals.sizes_of(trainer)

    def loader_at(size: int) -> Any:
        internals.set_sizes(
            trainer, size, max(1, user_size * accumulation // size) if keeps_the_recipe else accumulation
        )
        try:
            return trainer.get_train_dataloader()
        finally:
            internals.set_sizes(trainer, user_size, accumulation)

    data = _data_of(trainer, loader_at, user_size, Scan(progress, "training"), sample, exact=keeps_the_recipe)
    if data.replay is not None:
        trainer.train_dataset = data.replay
    if data.batch_size != user_size * trainer.args.world_size and not data.fixed:
        return dataclasses.replace(data, fixed="the loader's batches do not have the size in the trainer's arguments")
    return data


def regrouped_rows(trainer: transformers.Trainer, data: Data, count: int) -> tuple[Any, list[Any]] | None:
    """Some real rows in one batch and in two. Each is collated by itself, since the model may see its padding."""
    examples, collate = _first_rows(trainer, data, count)
    if len(examples) < 2:
        return None
    batch, places = from_places(collate, examples), np.arange(len(examples))
    whole, pieces = batch(places), np.split(places, [len(places) - max(1, (len(places) + 1) // 3)])
    if are_equal(whole, batch(places)):
        return whole, list(map(batch, pieces))
    return whole, [take_rows(whole, piece) for piece in pieces]  # random masks can be compared only within one draw


def _first_rows(trainer: transformers.Trainer, data: Data, count: int) -> tuple[list[Any], Callable[[Any], Any]]:
    """Rows that are not collated yet, and the collator. There are none of a stream that was not scanned."""
    with internals.with_plain_loaders(trainer), registry.random_state_kept():
        loader = trainer.get_train_dataloader()
    if isinstance(loader.dataset, IterableDataset):
        return list(data.first_rows[:count]), loader.collate_fn
    batches = checks.drawn(loaders.changed(loader, collate_fn=list), math.ceil(count / trainer.args.train_batch_size))
    return [row for batch in batches for row in batch][:count], loader.collate_fn


def validation_data(trainer: transformers.Trainer, progress: Progress) -> Data | None:
    """Several data sets share one size, so their batches take turns in the trials."""
    if trainer.eval_dataset is None:
        return None
    user_size = trainer.args.per_device_eval_batch_size

    def data_of(name: str | None) -> Data:
        def loader_at(size: int) -> Any:
            internals.set_evaluation_size(trainer, size)
            try:
                return trainer.get_eval_dataloader(name)
            finally:
                internals.set_evaluation_size(trainer, user_size)

        data = _data_of(trainer, loader_at, user_size, Scan(progress, "validation"), None, exact=True)
        if data.replay is not None and name is None:
            trainer.eval_dataset = data.replay
        elif data.replay is not None:
            trainer.eval_dataset[name] = data.replay
        return data

    first, *others = map(data_of, trainer.eval_dataset if isinstance(trainer.eval_dataset, dict) else [None])
    if not others:
        return first
    heavy = [(data, draw) for data in (first, *others) for draw in data.trial_rows.heavy_draws]
    in_turns = rows.Rows(lambda size, draw: heavy[draw][0].batch(size, heavy[draw][1]), tuple(range(len(heavy))))
    return dataclasses.replace(first, trial_rows=in_turns, rows=max(data.rows or 0 for data, _ in heavy) or None)


def _data_of(
    trainer: transformers.Trainer, loader_at: Callable[[int], Any], user_size: int, scan: Scan, sample: Any, exact: bool
) -> Data:
    devices = trainer.args.world_size

    def plain_loader_at(size: int) -> Any:
        with internals.with_plain_loaders(trainer), registry.random_state_kept():
            return loader_at(size)

    original = plain_loader_at(user_size)
    data = registry.scanned(original, scan, sample)

    def check(global_size: int, is_exact: bool) -> Mismatch | None:
        size = global_size // devices
        if loaders.batch_size_of(new := plain_loader_at(size)) != size:
            return Mismatch("the trainer builds its loader without the batch size in its arguments", Harm.FAILURE)
        if exact and not is_exact and isinstance(original.dataset, IterableDataset) and original.num_workers > 1:
            return Mismatch("the workers of a stream take turns by the batch, so an update would get other rows")
        if (mismatch := checks.other_epoch(original, new, size, exact or is_exact)) and not is_exact:
            return Mismatch(mismatch.reason)
        return mismatch or data.check(size, is_exact)

    return dataclasses.replace(data, batch_size=data.batch_size and data.batch_size * devices, check=check)


def pace_of(trainer: transformers.Trainer, run: Run, user_sizes: Sizes, now: Sizes) -> Pace:
    args, growth = trainer.args, now.effective_batch_size / user_sizes.effective_batch_size
    before, after = (run.updates_per_epoch(sizes) or math.inf for sizes in (user_sizes, now))
    if args.max_steps > 0:
        return Pace(before, after, growth, max_steps=args.max_steps)
    return Pace(before, after, growth, epochs=args.num_train_epochs)


def length_of(trainer: transformers.Trainer, updates_per_epoch: int | None) -> Length:
    args = trainer.args
    if args.max_steps > 0:
        return Length(0, "max_steps bounds the run, so a larger one would only make it take longer")
    callbacks = trainer.callback_handler.callbacks
    patience = min((getattr(callback, "early_stopping_patience", math.inf) for callback in callbacks), default=math.inf)
    interval = 1.0
    if args.eval_strategy == "steps" and updates_per_epoch:
        interval = (
            args.eval_steps * args.num_train_epochs if args.eval_steps < 1 else args.eval_steps / updates_per_epoch
        )
    return Length(args.num_train_epochs).or_stopped_after((patience + 1) * interval)
