import pytest

from batchfit._backends.tensorflow.allocations import Event, Footprint, replay


def test_a_gap_that_is_too_small_to_use_again_is_touched_but_not_needed():
    events = [(True, 0, 10), (True, 10, 20), (False, 0, 10), (True, 30, 20), (False, 10, 20), (True, 0, 25)]
    footprint = replay(Event(time, *each) for time, each in enumerate(events))
    assert footprint == Footprint(needed=45, touched=50, largest_block=25)


def test_the_users_own_margin_counts_towards_a_pool_that_is_split():
    footprint, room = Footprint(needed=800, touched=800, largest_block=200), 1000
    taken = [(room - footprint.lost_to_packing(room, margin)) * (1 - margin) for margin in (0, 0.1, 0.2)]
    assert [round(room - step) for step in taken] == [333] * 3  # two of the largest blocks, whatever the margin


@pytest.mark.parametrize(("block", "left_free"), [(30, 2 * 30), (3000, 3000 + 128)])
def test_room_is_left_for_a_split_and_for_a_block_that_is_handed_the_rest(block, left_free):
    footprint = Footprint(needed=10 * block << 20, touched=10 * block << 20, largest_block=block << 20)
    room = footprint.needed + (left_free << 20)
    assert footprint.lost_to_packing(room, margin=0) / 2**20 == pytest.approx(left_free, rel=0.01)
