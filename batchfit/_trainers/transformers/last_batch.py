"""On several ranks, accelerate fills an epoch's last batches with its first rows. Smaller batches get the same ones."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import transformers
from torch.utils.data import BatchSampler, IterableDataset

from batchfit._trainers.overrides import Override


def can_be_kept(trainer: transformers.Trainer) -> bool:
    """Where the first rank deals out the rows, it fills up to one for each rank, whatever the batch size is."""
    accelerator, is_stream = trainer.accelerator, isinstance(trainer.train_dataset, IterableDataset)
    deals_out = is_stream if accelerator.dispatch_batches is None else accelerator.dispatch_batches
    return deals_out or (accelerator.even_batches and not is_stream)


class _Filled(BatchSampler):
    def __init__(self, batches: Any, multiple: int) -> None:
        super().__init__(batches.sampler, batches.batch_size, batches.drop_last)
        self._batches, self._multiple = batches, multiple

    def __len__(self) -> int:
        return math.ceil(len(self._batches) * self.batch_size / self._multiple) * self._multiple // self.batch_size

    def __iter__(self) -> Iterator[list[int]]:
        rows = itertools.cycle([row for batch in self._batches for row in batch])
        for _ in range(len(self)):
            yield list(itertools.islice(rows, self.batch_size))


def filled_as_for(trainer: transformers.Trainer, recipe_size: int) -> Override:
    """`recipe_size` is the rows of one rank's batch, and a multiple of those that the trainer draws."""

    def get_train_dataloader(original: Callable[[], Any]) -> Any:
        loader = original()
        batches = getattr(loader.batch_sampler, "batch_sampler", None)
        if isinstance(batches, BatchSampler) and not batches.drop_last:
            loader.batch_sampler.batch_sampler = _Filled(batches, recipe_size * trainer.args.world_size)
        return loader

    return Override(trainer, "get_train_dataloader", get_train_dataloader)
