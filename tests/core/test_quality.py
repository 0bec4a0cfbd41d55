"""Quality and "keep" on the call, which is told of no epochs."""

import pytest

import batchfit


def find(limit=10**9, rows=40_000, **options):
    def step(size):
        if size > limit:
            raise MemoryError

    return batchfit.find_max_batch(step, range(rows) if rows else None, state=(), **options)


def test_the_call_returns_the_largest_and_advises_by_the_length_of_the_run():
    result = find(base_batch_size=16)
    assert (result.batch_size, result.limited_by) == (40_000, "dataset")
    assert "batchfit advises 32 for 1 epoch, 104 for 10 and 328 for 100" in str(result)
    assert "advises" not in str(find(base_batch_size=16, training=False))
    assert "advises 16, because the learning rate cannot follow" in str(find(base_batch_size=16, lr_scaling=None))


@pytest.mark.parametrize(
    ("options", "size"),
    [
        ({"base_batch_size": 16}, 32),
        ({}, 32),
        ({"base_batch_size": 50}, 50),
        ({"base_batch_size": 16, "rows": None}, 16),
        ({"base_batch_size": 4, "multiple_of": 3}, 24),
        ({"base_batch_size": 16, "min_batch_size": 35}, 35),
        ({"base_batch_size": 4, "lr_scaling": lambda ratio: ratio**2}, 16),
    ],
)
def test_quality_counts_one_epoch(options, size):
    result = find(objective="quality", **options)
    assert (result.batch_size, result.limited_by) == (size, "quality")


@pytest.mark.parametrize(("limit", "sizes"), [(999, (48, 1)), (48, (48, 1)), (47, (24, 2))])
def test_keep(limit, sizes):
    result = find(limit, base_batch_size=48, effective_batch_size="keep")
    assert (result.batch_size, result.accumulation_steps, result.lr_factor) == (*sizes, 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"effective_batch_size": "keep"}, "needs your own batch size"),
        ({"effective_batch_size": "same"}, "or 'keep'"),
        ({"objective": "quality"}, "needs to know the run"),
    ],
)
def test_what_cannot_be_known_is_asked_for(options, message):
    with pytest.raises(batchfit.BatchFitError, match=message):
        find(rows=None, **options)
