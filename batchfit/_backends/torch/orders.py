"""The keys that a `DataLoader` asks its data set for."""

import copy
import itertools
from collections.abc import Iterator, Sequence, Sized
from typing import Any

import numpy as np
import torch.distributed
from torch.utils import data as torch_data

from batchfit._backends.torch import loaders
from batchfit._data.scan import spread_over

#: These list every key before they give the first, which for a large data set takes gigabytes.
_SHUFFLERS = (torch_data.RandomSampler, torch_data.SubsetRandomSampler, torch_data.DistributedSampler)


def _sampler_of(loader: Any) -> Any:
    """None where the batch sampler chooses the rows by itself."""
    return loader.batch_sampler.sampler if loaders.cuts_its_sampler_plainly(loader) else None


def _candidates(loader: Any) -> Sequence[Any] | None:
    """The keys that an epoch draws from, where that can be told without running the sampler."""
    sampler = _sampler_of(loader)
    if type(sampler) is torch_data.SubsetRandomSampler:
        return sampler.indices
    is_built_in = type(sampler).__module__.startswith("torch.")
    is_one_shot = isinstance(sampler, Iterator) or isinstance(loader.batch_sampler, Iterator)
    return range(len(loader.dataset)) if isinstance(loader.dataset, Sized) and (is_built_in or is_one_shot) else None


def keeps_order(loader: Any) -> bool:
    """Whether the loader is unshuffled. Under several ranks a trainer may yet put in another sampler."""
    has_ranks = torch.distributed.is_available() and torch.distributed.is_initialized()
    return type(_sampler_of(loader)) is torch_data.SequentialSampler and not has_ranks


def to_scan(loader: Any) -> tuple[Iterator[Any], int | None]:
    """Every key that may come, and how many there are."""
    if (keys := _candidates(loader)) is not None:
        return (keys[place] for place in spread_over(len(keys))), len(keys)
    return itertools.chain.from_iterable(loader.batch_sampler), loaders.row_count(loader)


def first_of_an_epoch(loader: Any, count: int) -> list[Any]:
    """The first `count` indices of an epoch, as the sampler lays them out."""
    sampler, keys = _sampler_of(loader), _candidates(loader)
    if type(sampler) is torch_data.WeightedRandomSampler:
        shorter = copy.copy(sampler)
        shorter.num_samples = min(count, sampler.num_samples)
        return list(shorter)
    if keys is None:
        return list(itertools.islice(itertools.chain.from_iterable(loader.batch_sampler), count))
    count = min(count, len(keys))
    shuffles = isinstance(sampler, _SHUFFLERS) and getattr(sampler, "shuffle", True)
    places = np.random.default_rng(0).choice(len(keys), count, replace=False).tolist() if shuffles else range(count)
    return [keys[place] for place in places]
