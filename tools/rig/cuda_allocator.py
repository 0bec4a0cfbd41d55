"""A model of torch's CUDA caching allocator for one stream, after `c10/cuda/CUDACachingAllocator.cpp`.

It answers the questions that batchfit asks of `torch.cuda`, so it can stand in for that module.
"""

import bisect
import dataclasses
import types

import torch

MIB = 1 << 20
SMALLEST_BLOCK = 512
LARGEST_SMALL_REQUEST = MIB
#: cuBLAS takes this from the allocator once for each thread that multiplies, and never gives it back.
CUBLAS_WORKSPACE = 8 * MIB + (128 << 10)


def round_up(nbytes, unit):
    return -(-nbytes // unit) * unit


def segment_size(request):
    if request <= LARGEST_SMALL_REQUEST:
        return 2 * MIB
    return 20 * MIB if request < 10 * MIB else round_up(request, 2 * MIB)


@dataclasses.dataclass(eq=False, slots=True)
class Block:
    address: int
    size: int
    is_small: bool
    is_free: bool = True
    #: Its neighbours within the segment.
    before: "Block | None" = None
    after: "Block | None" = None


class CudaAllocator:
    """`held_by_others` includes the CUDA context. A driver that `spills` goes on in host memory, as on Windows."""

    def __init__(self, total, held_by_others=0, spills=False, fraction=1.0):
        self.total, self.held_by_others, self.spills, self.fraction = total, held_by_others, spills, fraction
        self.allocated = self.reserved = self.peak_allocated = 0
        self.errors = 0
        #: The most that was ever kept in host memory.
        self.spilled = 0
        #: Free blocks of the small and of the large pool, as (size, address, block) in that order.
        self._pools = {True: [], False: []}
        self._next_address = 0
        self._threads_with_workspace = set()

    def allocate(self, nbytes):
        size = round_up(nbytes, SMALLEST_BLOCK)
        is_small = size <= LARGEST_SMALL_REQUEST
        pool = self._pools[is_small]
        best_fit = bisect.bisect_left(pool, (size,))
        block = pool.pop(best_fit)[2] if best_fit < len(pool) else self._new_segment(size, is_small)
        remainder = block.size - size
        if remainder >= SMALLEST_BLOCK if is_small else remainder > LARGEST_SMALL_REQUEST:
            self._split(block, size)
        block.is_free = False
        self.allocated += block.size
        self.peak_allocated = max(self.peak_allocated, self.allocated)
        return block

    def free(self, block):
        self.allocated -= block.size
        block.is_free = True
        if block.after and block.after.is_free:
            self._unlist(block.after)
            self._absorb_next(block)
        if block.before and block.before.is_free:
            block = block.before
            self._unlist(block)
            self._absorb_next(block)
        self._list(block)

    def note_multiplication(self, thread):
        if thread not in self._threads_with_workspace:
            self.allocate(CUBLAS_WORKSPACE)
            self._threads_with_workspace.add(thread)

    def layout(self):
        """Equal layouts at the ends of two equal steps mean that the steps between them repeat for ever."""
        return self.reserved, [(size, address) for pool in self._pools.values() for size, address, _ in pool]

    def _new_segment(self, request, is_small):
        size = segment_size(request)
        if not self._driver_grants(size):
            self.empty_cache()
        if not self._driver_grants(size):
            self.errors += 1
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size / MIB:.2f} MiB.")
        self.reserved += size
        self.spilled = max(self.spilled, self.reserved + self.held_by_others - self.total)
        self._next_address += size
        return Block(self._next_address - size, size, is_small)

    def _driver_grants(self, size):
        if self.fraction < 1 and self.reserved + size > self.fraction * self.total:
            return False
        return self.spills or self.held_by_others + self.reserved + size <= self.total

    def _split(self, block, size):
        rest = Block(block.address + size, block.size - size, block.is_small, before=block, after=block.after)
        if block.after:
            block.after.before = rest
        block.size, block.after = size, rest
        self._list(rest)

    @staticmethod
    def _absorb_next(block):
        block.size += block.after.size
        block.after = block.after.after
        if block.after:
            block.after.before = block

    def _list(self, block):
        bisect.insort(self._pools[block.is_small], (block.size, block.address, block))

    def _unlist(self, block):
        pool = self._pools[block.is_small]
        del pool[bisect.bisect_left(pool, (block.size, block.address))]

    # What follows has the names and meanings of torch.cuda.

    def empty_cache(self):
        for pool in self._pools.values():
            for _, _, block in list(pool):
                if not (block.before or block.after):
                    self._unlist(block)
                    self.reserved -= block.size

    def get_device_name(self, device):
        return "a simulated card"

    def get_device_properties(self, device):
        return types.SimpleNamespace(total_memory=self.total)

    def get_per_process_memory_fraction(self, device):
        return self.fraction

    def mem_get_info(self, device):
        return max(0, self.total - self.held_by_others - self.reserved), self.total

    def memory_allocated(self, device):
        return self.allocated

    def max_memory_allocated(self, device):
        return self.peak_allocated

    def memory_reserved(self, device):
        return self.reserved

    def reset_peak_memory_stats(self, device):
        self.peak_allocated = self.allocated

    def synchronize(self, device):
        pass
