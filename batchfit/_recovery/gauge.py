"""Measures a call that is no trial, without instruments, and says how much larger it could be."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from batchfit._core.units import parse_bytes
from batchfit._recovery.capacity import Capacity
from batchfit._recovery.parts import Part
from batchfit._trial import host_memory
from batchfit._trial.device import Device
from batchfit._trial.oom import poisons_the_device

FindDevices = Callable[[], Sequence[Device]]
MemoryLimit = int | float | str | None
#: The share of the room that is aimed at. Past the host's there is no error to catch, so less of that.
_SHARE, _FATAL_SHARE = 0.85, 0.5
_GROWTH = 4


class Gauge:
    def __init__(self, find_devices: FindDevices, memory_limit: MemoryLimit) -> None:
        self._find_devices, self._limit = find_devices, memory_limit

    def measure(self, call: Callable[[], Any]) -> tuple[Any, float]:
        """What `call` returns, and how many times the memory that it took there is room for."""
        devices = [(device, in_use) for device in self._find_devices() if (in_use := device.in_use()) is not None]
        host_memory.trim()
        room = host_memory.room()
        on_host = room.nbytes * (_FATAL_SHARE if room.fatal else _SHARE)
        if self._limit is not None and all(device.on_host for device, _ in devices):
            on_host = min(on_host, _SHARE * parse_bytes(self._limit, host_memory.total()))
        for device, _ in devices:
            device.reset_peak()
        with host_memory.Growth() as growth:
            returned = call()
        factors = [on_host / max(1, growth.nbytes)]
        for device, before in devices:
            if (peak := device.peak()) and (total := device.total()):
                budget = total if self._limit is None else min(total, parse_bytes(self._limit, total))
                factors.append(_SHARE * (budget - before) / max(1, peak - before))
        return returned, min(factors)

    def capacity(self, batch: Part, run: Callable[[Part], object]) -> Capacity | None:
        """Runs larger and larger parts, none of which is expected to pass the limit. None if the step fails on one."""
        part = batch.split(max(1, batch.rows // 2))[0]
        try:
            run(part)  # the first call loads and compiles
            while True:
                headroom = self.measure(functools.partial(run, part))[1]
                larger = batch.split(math.ceil(batch.rows / max(1, int(part.rows * min(_GROWTH, headroom)))))[0]
                if not part.rows < larger.rows < batch.rows:
                    return Capacity.of([part.batch], headroom)
                part = larger
        except Exception as error:  # it may need its whole batch, and if it lacks memory the rescue will find that too
            if poisons_the_device(error):
                raise
            return None
