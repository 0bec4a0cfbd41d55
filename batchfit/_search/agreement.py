"""One answer for all ranks. How often they meet does not depend on how many trials each has run."""

import dataclasses
import itertools
from collections.abc import Callable, Hashable, Iterator

from batchfit._core.errors import BatchFitError, InputError
from batchfit._core.options import Options
from batchfit._core.report import NothingFitsError
from batchfit._data.data import Harm, Mismatch
from batchfit._plan.space import Space
from batchfit._search.bracket import Found, runs
from batchfit._trial.ranks import Joint
from batchfit._trial.runner import Runner
from batchfit._trial.workload import Workload

#: So many sizes below the smallest answer are looked at for one that gives all ranks as many steps.
_MOST_CANDIDATES = 256
#: The share of a size that is tried next, if it has failed with the real collectives.
_STEP_BACK = 0.85
_UNEQUAL = "the ranks' shards differ in length, and at a smaller size some would take more steps than others"
_MAY_BE_UNEQUAL = "the ranks' shards have no length, and at a smaller size some might take more steps than others"


def refuse_unlike_ranks(workload: Workload) -> None:
    sizes = workload.ranks.gather(workload.run.batch_size)
    if len(set(sizes)) > 1 and workload.trains:
        raise InputError(f"The ranks have different batch sizes, {sizes}, and batchfit gives all one. Make them equal.")


def agreed(
    runner: Runner, space: Space, on_this_rank: Found, val_size: int | None, options: Options, is_settled: bool
) -> tuple[Found, int | None, Mismatch | None]:
    """The sizes for all ranks, once they have run on this one too, and why they would not do, if so."""
    ranks = runner.workload.ranks
    found, gathered = least(runner.workload, on_this_rank) or on_this_rank, ranks.gather(val_size)
    val_size = min(filter(None, gathered), default=None)
    if len(gathered) > 1 and val_size and all(gathered):
        val_size = _val_size_with_equal_steps(runner.workload, val_size)
    while True:
        mismatch = None
        if len(gathered) > 1 and found.limited_by != "own_batches" and not is_settled:
            found, mismatch = _with_equal_steps(runner.workload, space, found)
        if not runs(runner.train, runner.training, found.size, options):
            raise BatchFitError(
                f"Batch size {found.size:,} failed here although {on_this_rank.size:,} had run. "
                "Something else is taking memory on this device; set memory_limit to leave it room."
            ) from runner.error
        ending = runner.train_with_all_ranks(found.size, options.steps_per_trial) if ranks.share_the_model else None
        if ending is Joint.DIVERGED:
            found = _with_note(found, "the ranks' collectives differ, so this size was not run with the real ones")
        if ending is not Joint.OUT_OF_MEMORY:
            return found, val_size, mismatch
        found = _below(found, Space(found.size, found.size) if is_settled else space)


def _with_note(found: Found, note: str) -> Found:
    return dataclasses.replace(found, notes=(*found.notes, note))


def _below(found: Found, space: Space) -> Found:
    problem = f"{found.size:,} ran on each rank alone, but not with the real collectives"
    size = space.at_most(max(_STEP_BACK * found.size, min(found.size - 1, space.at_least(1) or 1)))
    if not size or found.limited_by == "own_batches":
        raise NothingFitsError(f"Batch size {problem}, and no smaller one is allowed. Shard the model more finely.")
    return _with_note(Found(size, "memory", size, size, found.notes), problem)


def _downwards(size: int | None, space: Space) -> Iterator[int]:
    while size:
        yield size
        size = space.at_most(size - 1)


def _largest_with_equal_steps(
    workload: Workload, sizes: list[int], user_size: int | None, steps_at: Callable[[int], Hashable]
) -> tuple[int | None, bool]:
    """The first of `sizes` at which no rank takes more steps than another, and whether the steps could be counted."""
    gathered = workload.ranks.gather({size: steps_at(size) for size in filter(None, (*sizes, user_size))})
    is_known = all(steps[sizes[0]] is not None for steps in gathered)

    def is_equal(size: int) -> bool:
        if not is_known:  # whole numbers of the own batches come out as equal as those did
            return size % (user_size or 1) == 0
        return all(size in steps for steps in gathered) and len({steps[size] for steps in gathered}) == 1

    if user_size and not is_equal(user_size):  # the run bears that already
        return sizes[0], is_known
    return next(filter(is_equal, sizes), None if user_size else sizes[0]), is_known


def _candidates(largest: int, user_size: int | None, space: Space) -> list[int]:
    near = itertools.islice(_downwards(largest, space), _MOST_CANDIDATES)
    sure = [
        size
        for size in ((largest - largest % user_size, user_size) if user_size else ())
        if space.at_most(size) == size <= largest
    ]
    return sorted({*near, *sure}, reverse=True)


def _with_equal_steps(workload: Workload, space: Space, found: Found) -> tuple[Found, Mismatch | None]:
    run = workload.run
    size, is_known = _largest_with_equal_steps(
        workload,
        _candidates(found.size, run.batch_size, space),
        run.batch_size,
        lambda size: workload.batches_per_epoch(space.sizes_at(size, run)),
    )
    if size is None:
        return found, Mismatch(_UNEQUAL, Harm.FAILURE) if is_known else Mismatch(_MAY_BE_UNEQUAL)
    if size == found.size:
        return found, None
    note = f"at {found.size:,} some ranks {'would' if is_known else 'might'} take more steps than others"
    return _with_note(dataclasses.replace(found, size=size), note), None


def unequal_steps_at(workload: Workload, space: Space, size: int) -> Mismatch | None:
    if workload.ranks.data_parallel == 1:
        return None
    only = dataclasses.replace(space, minimum=size, maximum=size)
    return _with_equal_steps(workload, only, Found(size, "memory", size, size))[1]


def least(workload: Workload, on_this_rank: Found | None) -> Found | None:
    """The answer of the rank with the least room."""
    gathered = workload.ranks.gather(on_this_rank)
    rank, found = min(enumerate(gathered), key=lambda pair: pair[1].size if pair[1] else 0)
    return (
        dataclasses.replace(found, by_rank=rank) if found and on_this_rank and found.size < on_this_rank.size else found
    )


def _val_size_with_equal_steps(workload: Workload, size: int) -> int:
    """The own size comes next after `size`, since it is sure to evaluate the same rows."""
    user_size = workload.run.val_batch_size
    sizes = [size, user_size] if user_size and user_size <= size else _candidates(size, user_size, Space())
    return _largest_with_equal_steps(workload, sizes, user_size, workload.val_batches)[0] or size
