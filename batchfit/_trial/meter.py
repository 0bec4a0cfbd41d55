"""Turns one step into a reading of every pool of memory that it draws on."""

import math
from collections.abc import Mapping
from dataclasses import replace

from batchfit._trial import host_memory
from batchfit._trial.device import Device, Step
from batchfit._trial.reading import DEVICE, HOST, LIMIT, TENSOR, Reading

#: What an allocator that does raise is expected to lose to fragmentation. Tuned on a CPU.
FRAGMENTATION = 0.03
#: Under a resource limit, kernels and heap that earlier sizes left behind move the boundary.
_HEAP_BLUR = 0.06


def measure(device: Device, step: Step, limit: int | None) -> dict[str, Reading]:
    host_memory.trim()
    room = host_memory.room(device.allocates_one_block)
    with host_memory.Growth() as growth:
        seen = device.measure(step)
    grown = max(0, growth.nbytes - (seen.overhead if seen else 0))
    on_host = Reading(
        grown,
        budget=max(1, room.nbytes),
        slack=0 if room.fatal else min(0.5, max(FRAGMENTATION, host_memory.NOISE / max(1, room.nbytes))),
        blur=0 if room.fatal else _HEAP_BLUR,
        noise=host_memory.NOISE,
        fatal=room.fatal,
    )
    if device.on_host:
        counted = seen.peak - seen.resident if seen else 0
        if seen:
            peak_by_op = {key: nbytes - seen.resident for key, nbytes in seen.peak_by_op.items()}
            on_host = replace(on_host, peak=max(grown, counted), peak_by_op=peak_by_op)
        # The framework's count is exact, so it stands unless nearly all of the memory went past it.
        # A heap that reuses no freed block grows by all that was allocated, however little was alive at once.
        explained = max(8 * counted, seen.allocated if seen else 0) + 4 * host_memory.NOISE
        if seen is None or (seen.budget is None and grown > explained):
            resident = seen.resident if seen else device.resident()
            seen = Reading(resident + grown, resident, noise=host_memory.NOISE)
    readings = {HOST: on_host} if device.is_real else {}
    if seen:
        readings[DEVICE] = seen
        if largest := max(seen.tensors.values(), default=seen.largest):
            readings[TENSOR] = Reading(largest, peak_by_op=seen.tensors, budget=device.largest_tensor, fatal=True)
        if limit:
            readings[LIMIT] = replace(seen, budget=limit, slack=0, blur=0, fatal=False)
    return readings


def budget_of(readings: Mapping[str, Reading], device: Device) -> int | None:
    """The tightest budget, on the scale of the device's peak."""
    if not readings:
        return None
    budgets = [readings[pool].budget for pool in (DEVICE, LIMIT) if pool in readings]
    if device.on_host and HOST in readings:
        budgets.append(readings[DEVICE].resident + (readings[HOST].budget or 0))
    return min(filter(None, budgets), default=None)


def spare_bytes(readings: Mapping[str, Reading]) -> float:
    """What a step leaves free, in the pool that has the least."""
    pools = (reading for pool, reading in readings.items() if pool != TENSOR)
    return min((one.budget - one.peak for one in pools if one.budget), default=math.inf)
