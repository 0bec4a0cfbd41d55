"""Says why splitting did not save a batch."""

from batchfit._core.units import format_bytes
from batchfit._explain import findings
from batchfit._explain.growth import steady_growth
from batchfit._recovery.gauge import FindDevices
from batchfit._trial import host_memory

_LEAST_INTERVALS = 3


class Held:
    """What stays in memory between steps. It is read at steps 1, 2, 4, 8 and so on, and so costs nothing."""

    def __init__(self, find_devices: FindDevices) -> None:
        self._find_devices = find_devices
        self._readings: list[tuple[int, int]] = []
        self._steps = 0

    def before_step(self) -> None:
        if self._steps.bit_count() == 1:
            self._readings.append((self._steps, self._now()))
        self._steps += 1

    def _now(self) -> int:
        return sum(device.in_use() or 0 for device in self._find_devices()) or host_memory.resident()

    def _leak_per_step(self) -> float | None:
        readings = self._readings[-_LEAST_INTERVALS - 1 :]
        return steady_growth(readings, host_memory.NOISE) if len(readings) > _LEAST_INTERVALS else None

    def leak(self) -> str | None:
        return f"The cause is a leak. {findings.leak(rate, None).message}" if (rate := self._leak_per_step()) else None

    def cause(self) -> str:
        if leak := self.leak():
            return leak
        held = f"This process held {format_bytes(self._readings[-1][1])} between steps. " if self._readings else ""
        return (
            f"No batch size helps. {held}Either one row is too large, or the weights, their gradients and the "
            "optimizer's state leave no room, or another process has taken it. batchfit.explain() says which."
        )
