"""Watches a training loop for memory that grows from step to step."""

from __future__ import annotations

import collections
import time
import warnings
from collections.abc import Callable, Sequence

from batchfit._core.errors import MemoryLeakWarning
from batchfit._explain import findings
from batchfit._explain.growth import steady_growth
from batchfit._trial import host_memory
from batchfit._trial.device import Device

WINDOW_STEPS = 16
#: Windows in a row that must each set a new high: more than a cache usually takes to fill. Tuned on a CPU.
_EVIDENCE = 8
#: Fewer are enough when waiting for the rest might mean waiting for the crash.
_URGENT_EVIDENCE = 3
_SMALLEST_GROWTH = 8 << 20
#: The share of the loop's time that reading memory may take.
_TIME_SHARE = 0.002


class Trend:
    """Judges one pool by its floor in each window of steps, which long batches and validation do not lift."""

    def __init__(self) -> None:
        self._floors: collections.deque[tuple[int, int]] = collections.deque(maxlen=_EVIDENCE + 1)
        self._highest = 0

    def add(self, step: int, floor: int) -> None:
        # Memory that is given back now and then, such as an epoch's outputs, is no leak.
        if floor <= self._highest:
            self._floors.clear()
        self._highest = max(self._highest, floor)
        self._floors.append((step, floor))

    def bytes_per_step(self, windows: int) -> float | None:
        """The growth over the last `windows`, if it was steady."""
        floors = list(self._floors)[-windows - 1 :]
        return steady_growth(floors, _SMALLEST_GROWTH) if len(floors) > windows else None


class Watcher:
    """What `batchfit.watch()` returns. Call `step()` after each train step. Warns once, with `MemoryLeakWarning`.

    Attributes:
        bytes_per_step: The growth that was warned about, or None.
    """

    def __init__(self, find_devices: Callable[[], Sequence[Device]], quiet_steps: int = 0) -> None:
        """`quiet_steps` is the length of the first epoch, during which a data cache may well be filling."""
        self._find_devices, self._quiet_steps = find_devices, quiet_steps
        self._pools: list[tuple[Device | None, Trend]] = []
        self._lowest: list[tuple[int, int]] | None = None
        self._steps = self._window_start = 0
        self._next_reading = 0.0
        self._costs = collections.deque([0.0], maxlen=3)
        self.bytes_per_step: float | None = None

    def __enter__(self) -> Watcher:
        return self

    def __exit__(self, *_: object) -> None:
        self._next_reading = float("inf")

    def step(self, count: int = 1) -> None:
        self._steps += count
        if time.perf_counter() >= self._next_reading and self._steps > WINDOW_STEPS:
            self._read()

    def _read(self) -> None:
        if not self._pools:
            # Not sooner, since reading a device starts its runtime.
            devices = [device for device in self._find_devices() if device.in_use() is not None]
            self._pools = [(device, Trend()) for device in (*devices, None)]
            self._window_start = self._steps
        started = time.perf_counter()
        used = [
            ((device.in_use() or 0) if device else host_memory.resident(), self._steps) for device, _ in self._pools
        ]
        # One reading that was interrupted would otherwise blind the watch for five hundred times as long.
        self._costs.append(time.perf_counter() - started)
        self._next_reading = started + min(self._costs) / _TIME_SHARE
        self._lowest = list(map(min, self._lowest or used, used))
        if self._steps - self._window_start < WINDOW_STEPS:
            return
        for (device, trend), (floor, step) in zip(self._pools, self._lowest, strict=True):
            trend.add(step, floor)
            if self.bytes_per_step is None:
                self._judge(device, trend, floor)
        self._lowest, self._window_start = None, self._steps

    def _judge(self, device: Device | None, trend: Trend, used: int) -> None:
        if (rate := trend.bytes_per_step(_URGENT_EVIDENCE)) is None:
            return
        rooms = [host_memory.room().nbytes] if device is None or device.on_host else []
        rooms += [total - used] if device and (total := device.total()) else []
        room = min(rooms, default=None)
        patience = max(self._quiet_steps - self._steps, 0) + 2 * _EVIDENCE * WINDOW_STEPS
        if room is None or room / rate > patience:
            past_first_epoch = self._steps > self._quiet_steps + (_URGENT_EVIDENCE + 1) * WINDOW_STEPS
            if not past_first_epoch or (rate := trend.bytes_per_step(_EVIDENCE)) is None:
                return
        self.bytes_per_step, self._next_reading = rate, float("inf")
        where = device.name if device else "host"
        warnings.warn(f"{where}: {findings.leak(rate, room).message}", MemoryLeakWarning, stacklevel=4)
