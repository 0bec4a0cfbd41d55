"""How much training a trainer's settings and callbacks promise."""

import math
from typing import Any

from batchfit._plan.pace import Pace
from batchfit._plan.run import Length, Sizes
from batchfit._trainers.lightning import internals, strategies
from batchfit._trainers.lightning.base import Trainer
from batchfit._trainers.lightning.data import Loaders, limited

#: What Lightning sets when it is given no bound. By the time of any hook, it cannot be told from a choice.
_DEFAULT_EPOCHS = 1000


def batches_per_epoch(trainer: Trainer, train: Loaders, size: int) -> float:
    limit = math.ceil(train.row_limit / size) if train.row_limit else trainer.limit_train_batches
    return limited(train.batches_per_epoch(size), limit)


def pace_of(trainer: Trainer, train: Loaders, user_sizes: Sizes, now: Sizes) -> Pace:
    def updates(sizes: Sizes) -> float:
        batches = batches_per_epoch(trainer, train, sizes.batch_size)
        return batches if batches == math.inf else math.ceil(batches / sizes.accumulation_steps)

    def rows_per_update(sizes: Sizes) -> float:
        return min(sizes.effective_batch_size, train.rows(strategies.data_parallel_ranks(trainer)) or math.inf)

    return Pace(
        updates(user_sizes),
        updates(now),
        rows_per_update(now) / rows_per_update(user_sizes),
        math.inf if trainer.max_epochs in (None, -1) else trainer.max_epochs,
        math.inf if trainer.max_steps == -1 else trainer.max_steps,
    )


def schedules_accumulation(trainer: Trainer) -> bool:
    kind = internals.part(trainer, "callbacks").GradientAccumulationScheduler
    return any(isinstance(callback, kind) for callback in trainer.callbacks)


def length_of(trainer: Trainer, train: Loaders, user_sizes: Sizes) -> Length:
    if doubt := _why_it_should_not_grow(trainer, train, user_sizes):
        return Length(0, doubt)
    least = max(1, trainer.min_epochs or 0)
    stops = [
        _epochs_before_stop(trainer, train, callback) for callback in trainer.callbacks if hasattr(callback, "patience")
    ]
    if train.has_drawn_rows:
        return Length(1, "the data does not start over")
    if trainer.max_epochs in (None, -1, _DEFAULT_EPOCHS) and not stops:
        return Length(least, "max_epochs is -1 or Lightning's default, and the run may be ended at any time")
    length = Length(math.inf if trainer.max_epochs in (None, -1) else max(1, trainer.max_epochs))
    return length.or_stopped_after(max(min(stops, default=math.inf), trainer.min_epochs or 0))


def _why_it_should_not_grow(trainer: Trainer, train: Loaders, user_sizes: Sizes) -> str | None:
    timer = internals.part(trainer, "callbacks").Timer
    if any(isinstance(callback, timer) and callback.time_remaining() is not None for callback in trainer.callbacks):
        return "the run is bounded by time, so its length is not known"
    if schedules_accumulation(trainer):
        return "the run schedules its own effective batch"
    if pace_of(trainer, train, user_sizes, user_sizes).keeps_its_steps:
        return "max_steps bounds the run, so a larger one would only make it take longer"
    limit = trainer.limit_train_batches
    if isinstance(limit, int) and limit < train.batches_per_epoch(user_sizes.batch_size):
        return "limit_train_batches bounds an epoch, so a larger one would only make it take longer"
    return None


def _epochs_before_stop(trainer: Trainer, train: Loaders, stopper: Any) -> float:
    """Patience counts validation runs, of which an epoch may have several, or none."""
    ends_at_once = getattr(stopper, "stopping_threshold", None) is not None or not isinstance(stopper.patience, int)
    checks = 1 if ends_at_once else stopper.patience + 1
    interval, every_n_epochs = trainer.val_check_interval, trainer.check_val_every_n_epoch
    if interval is None:  # validation goes by the time
        return 0
    if isinstance(interval, int):
        return checks * interval / batches_per_epoch(trainer, train, train.user_size)
    return checks * (interval if interval < 1 else every_n_epochs or 1)
