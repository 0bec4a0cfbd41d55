"""The models of the allocators follow torch's source. `pytest -m gpu` holds the CUDA one against a card."""

import pytest
import torch

from tools.rig.card import meta_as_card
from tools.rig.cuda_allocator import CUBLAS_WORKSPACE, MIB, CudaAllocator
from tools.rig.mps_allocator import MpsAllocator


@pytest.mark.parametrize(
    ("request_bytes", "block", "segment"),
    [
        (1, 512, 2 * MIB),
        (MIB, MIB, 2 * MIB),
        (MIB + 1, MIB + 512, 20 * MIB),
        (10 * MIB, 10 * MIB, 10 * MIB),
        (11 * MIB, 12 * MIB, 12 * MIB),  # a remainder of 1 MiB is not split off
    ],
)
def test_blocks_and_segments_are_rounded(request_bytes, block, segment):
    card = CudaAllocator(100 * MIB)
    card.allocate(request_bytes)
    assert (card.allocated, card.reserved) == (block, segment)


def test_a_small_block_pins_its_large_segment_until_it_is_freed():
    card = CudaAllocator(100 * MIB)
    card.free(card.allocate(80 * MIB))
    small = card.allocate(2 * MIB)
    with pytest.raises(torch.OutOfMemoryError):
        card.allocate(80 * MIB)
    card.free(small)
    card.allocate(80 * MIB)
    assert card.reserved == 80 * MIB


def test_free_segments_do_not_merge_but_are_given_back_when_the_driver_refuses():
    card = CudaAllocator(100 * MIB, held_by_others=10 * MIB)
    for block in [card.allocate(40 * MIB), card.allocate(40 * MIB)]:
        card.free(block)
    card.allocate(60 * MIB)
    assert (card.reserved, card.errors, card.mem_get_info(0)) == (60 * MIB, 0, (30 * MIB, 100 * MIB))


def test_the_smallest_free_block_that_fits_is_taken():
    card = CudaAllocator(100 * MIB)
    large, small = card.allocate(40 * MIB), card.allocate(20 * MIB)
    card.free(large)
    card.free(small)
    assert card.allocate(15 * MIB).address == small.address


def test_a_driver_that_spills_raises_nothing():
    card = CudaAllocator(100 * MIB, spills=True)
    card.allocate(130 * MIB)
    assert (card.spilled, card.mem_get_info(0)[0]) == (30 * MIB, 0)


def test_real_ops_take_and_return_blocks_and_views_take_none():
    with meta_as_card(CudaAllocator(100 * MIB)) as card:
        matrix = torch.ones(512, 512, device="meta")
        view = matrix.t()[1:]
        assert card.allocated == MIB
        product = matrix @ matrix
        assert card.allocated == 2 * MIB + CUBLAS_WORKSPACE
        del matrix, product
        assert card.allocated == MIB + CUBLAS_WORKSPACE
        del view
        assert card.allocated == CUBLAS_WORKSPACE


def test_mps_cuts_large_buffers_from_heaps_of_one_gibibyte():
    mac = MpsAllocator(8192 * MIB)
    buffers = [mac.allocate(300 * MIB) for _ in range(4)]
    assert mac.reserved == 2048 * MIB
    mac.free(buffers.pop())
    mac.empty_cache()
    assert mac.reserved == 1024 * MIB
