"""The one test for a leak: memory that grows steadily from step to step."""

import gc
import itertools
import statistics
from collections.abc import Callable, Sequence

from batchfit._trial import host_memory
from batchfit._trial.device import Device, Step

#: The steps done, and the bytes in use after them.
Mark = tuple[int, int]
#: How to read a pool's bytes, and the least growth per step that counts there.
Pool = tuple[Callable[[], int | None], float]


def steady_growth(marks: Sequence[Mark], least_bytes: float) -> float | None:
    """Bytes per step. None for a cache, which fills ever more slowly, and for a jump, as when a backbone thaws."""
    rates = [(now[1] - then[1]) / (now[0] - then[0]) for then, now in itertools.pairwise(marks)]
    typical = statistics.median_low(rates)
    is_steady = 0.4 * typical < min(rates) <= max(rates) < 3 * typical and sum(rates[-2:]) > 0.7 * sum(rates[:2])
    return typical if is_steady and typical * (marks[-1][0] - marks[0][0]) >= least_bytes else None


def kept_by(step: Step, device: Device, pools: Sequence[Pool], repeats: int) -> list[float]:
    """The bytes that each call of `step` leaves in each pool. Only if a first call leaves some is it repeated."""
    marks: list[list[Mark]] = [[] for _ in pools]

    def mark() -> None:
        for seen, (read, _) in zip(marks, pools, strict=True):
            seen.append((len(seen), read() or 0))

    def has_grown() -> bool:
        device.wait(step())
        return any((read() or 0) - seen[-1][1] >= least for seen, (read, least) in zip(marks, pools, strict=True))

    mark()
    for _ in range(1 + repeats):
        if not has_grown():
            return [0] * len(pools)
        gc.collect()  # it takes a moment, so it waits for a suspicion
        host_memory.trim()
        mark()
    # The first call may have filled a cache.
    return [steady_growth(seen[1:], least * repeats) or 0 for seen, (_, least) in zip(marks, pools, strict=True)]
