"""A model of torch's MPS allocator, after `aten/src/ATen/mps/MPSAllocator.mm`. It stands in for `torch.mps`.

Buffers are cut from heaps, and are cached whole. Gaps within a heap, which Metal manages, are left out.
"""

import dataclasses

from tools.rig.cuda_allocator import MIB, round_up

LARGE_HEAP, EXTRA_LARGE_HEAP = 32 * MIB, 1024 * MIB
#: Multiples of the recommended size. Past the first, heaps are cut to measure; past the second, it raises.
LOW_WATERMARK, HIGH_WATERMARK = 1.4, 1.7
#: Metal's arrays fail an assertion past this, on some versions of macOS.
LARGEST_ARRAY = 1 << 32


class ProcessAborted(BaseException):
    """Stands for a failure that no `except Exception` sees."""


@dataclasses.dataclass(eq=False)
class Heap:
    size: int
    is_small: bool
    available: int


@dataclasses.dataclass(eq=False)
class Buffer:
    size: int
    heap: Heap


class MpsAllocator:
    def __init__(self, recommended):
        self.recommended = recommended
        self.allocated = self.reserved = self.errors = 0
        #: The most that the heaps ever took together.
        self.peak_reserved = 0
        self._heaps, self._cached = [], []

    def allocate(self, nbytes):
        if nbytes > LARGEST_ARRAY:
            raise ProcessAborted("failed assertion: total bytes of NDArray > 2**32")
        size = round_up(nbytes, 256)
        buffer = self._cached_buffer(size) or self._new_buffer(size)
        self.allocated += buffer.size
        return buffer

    def free(self, buffer):
        self.allocated -= buffer.size
        self._cached.append(buffer)

    def note_multiplication(self, thread):
        pass

    def _cached_buffer(self, size):
        fitting = (buffer for buffer in self._cached if buffer.size >= size and buffer.heap.is_small == (size <= MIB))
        buffer = min(fitting, key=lambda buffer: buffer.size, default=None)
        if buffer and buffer.size <= size + LARGE_HEAP:
            self._cached.remove(buffer)
            return buffer
        if buffer and not self._heap_with_room(size):  # it is too large to use, but its place in the heap will do
            self._release(buffer)
        return None

    def _heap_with_room(self, size):
        roomy = (heap for heap in self._heaps if heap.available >= size and heap.is_small == (size <= MIB))
        return min(roomy, key=lambda heap: heap.available, default=None)

    def _new_buffer(self, size):
        if self.reserved + size > HIGH_WATERMARK * self.recommended:
            self.empty_cache()
        if self.reserved + size > HIGH_WATERMARK * self.recommended:
            self.errors += 1
            raise RuntimeError(f"MPS backend out of memory. Tried to allocate {size / MIB:.2f} MiB.")
        heap = self._heap_with_room(size) or self._new_heap(size)
        heap.available -= size
        return Buffer(size, heap)

    def _new_heap(self, request):
        if request < 10 * MIB:
            size = 8 * MIB if request <= MIB else LARGE_HEAP
        elif request < EXTRA_LARGE_HEAP // 2 and self.reserved < LOW_WATERMARK * self.recommended:
            size = EXTRA_LARGE_HEAP
        else:
            size = round_up(request, 2 * MIB)
        self._heaps.append(Heap(size, request <= MIB, available=size))
        self.reserved += size
        self.peak_reserved = max(self.peak_reserved, self.reserved)
        return self._heaps[-1]

    def _release(self, buffer):
        self._cached.remove(buffer)
        buffer.heap.available += buffer.size

    # What follows has the names and meanings of torch.mps.

    def empty_cache(self):
        for buffer in list(self._cached):
            self._release(buffer)
        self._heaps = [heap for heap in self._heaps if heap.available < heap.size]
        self.reserved = sum(heap.size for heap in self._heaps)

    def recommended_max_memory(self):
        return self.recommended

    def current_allocated_memory(self):
        return self.allocated

    def driver_allocated_memory(self):
        return self.reserved

    def synchronize(self):
        pass
