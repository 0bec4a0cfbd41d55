import json

import pytest

from batchfit._backends.tensorflow.allocations import Event, Footprint, replay
from tests.end_to_end.test_real_errors import CAPS
from tests.processes import run_module


def test_a_gap_that_is_too_small_to_use_again_is_touched_but_not_needed():
    events = [(True, 0, 10), (True, 10, 20), (False, 0, 10), (True, 30, 20), (False, 10, 20), (True, 0, 25)]
    footprint = replay(Event(time, *each) for time, each in enumerate(events))
    assert footprint == Footprint(needed=45, touched=50, largest_block=25)


def test_the_users_own_margin_counts_towards_a_pool_that_is_split():
    footprint, room = Footprint(needed=800, touched=800, largest_block=200), 1000
    assert [round(footprint.lost_to_packing(room, margin)) for margin in (0, 0.1, 0.2)] == [333, 233, 133]


@pytest.mark.parametrize(("block", "left_free"), [(30, 2 * 30), (3000, 3000 + 128)])
def test_room_is_left_for_a_split_and_for_a_block_that_is_handed_the_rest(block, left_free):
    footprint = Footprint(needed=10 * block << 20, touched=10 * block << 20, largest_block=block << 20)
    room = footprint.needed + (left_free << 20)
    assert footprint.lost_to_packing(room, margin=0) / 2**20 == pytest.approx(left_free, rel=0.01)


def test_an_oversized_block_counts_for_what_was_asked_or_the_summary_says_that_it_could_not():
    printed = run_module("tests.end_to_end.jobs.pool_job", **CAPS).stdout
    peaks = json.loads(printed.splitlines()[-1])
    assert peaks["own profiler"] == [150, False]
    assert peaks["user's profiler"] == peaks["no events"] == [pytest.approx(254, abs=3), True]  # the pool's own count


@pytest.mark.parametrize("mode", ["auto", "power"])
def test_a_step_of_one_block_is_not_handed_the_whole_pool(mode):
    printed = run_module("tests.end_to_end.jobs.one_block_job", mode, **CAPS).stdout
    assert 128 <= int(printed.split()[-1]) <= 192


def test_a_frozen_table_that_is_read_sparsely_takes_no_more_than_one_more_copy():
    printed = run_module(
        "tests.end_to_end.jobs.frozen_table_job",
        KERAS_BACKEND="tensorflow",
        **CAPS | {"TF_CPU_BFC_MEM_LIMIT_IN_MB": "1500"},
    )
    assert float(printed.stdout.split()[-1]) < 2.1
