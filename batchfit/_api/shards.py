"""What a rank passes to a call as its data, as the data of all ranks."""

import dataclasses
from typing import Any

from batchfit._core.errors import InputError
from batchfit._data.data import Data
from batchfit._trial.ranks import Ranks


def of_all_ranks(data: Data, source: Any, ranks: Ranks) -> Data:
    """A loader is what this rank trains on. A data set is yet to be dealt out, unless the ranks' lengths differ."""
    if (count := ranks.data_parallel) == 1:
        return data
    is_own_shard = len(set(ranks.gather(data.rows))) > 1
    # Only accelerate's loaders have this. They hold all rows, and deal their batches out.
    if not hasattr(source, "total_batch_size"):
        is_own_shard = is_own_shard or data.batch_size is not None
    elif any(getattr(dealer, "split_batches", False) for dealer in (source, source.batch_sampler, source.dataset)):
        raise InputError(
            "With split_batches=True a loader's size is that of all ranks, and batchfit's is that of one. "
            "Turn it off, and divide the size by the number of ranks."
        )
    factor = count if is_own_shard else 1
    return dataclasses.replace(
        data,
        rows=data.rows and data.rows * factor,
        rows_at_least=data.rows_at_least and data.rows_at_least * factor,
        batch_size=data.batch_size and data.batch_size * count,
        check=lambda size, exact: data.check(size // count, exact),
    )
