"""Finds the smallest size that is nearly as fast as the fastest."""

import math
import time
from collections.abc import Callable

import numpy as np

from batchfit._core.progress import Progress
from batchfit._plan.space import Space
from batchfit._trial.workload import Workload

NEARLY_AS_FAST = 0.95
#: How often and how long each size is timed, and how often the gap below the answer is halved. Tuned on a CPU.
_ROUNDS, _SECONDS_PER_VISIT, _REFINEMENTS = 5, 0.05, 2
#: Sizes with this share of the best speed are timed again, for so many rounds or seconds. Tuned on a CPU.
_CONTENDS, _PLAY_OFF_ROUNDS, _PLAY_OFF_SECONDS = 0.6, 20, 10


def smallest_fast_size(
    step_seconds: Callable[[list[int]], list[float]], space: Space, largest: int
) -> tuple[int, dict[int, float]]:
    """The size, and samples per second at each size timed.

    Other work on the machine only ever adds time, so each size is scored by its quickest step. Sizes take
    turns over several rounds, so that a busy spell cannot fall on one size alone.
    """
    speeds: dict[int, float] = {}

    def time_in_turns(sizes: list[int], rounds: int) -> None:
        for _ in range(rounds):
            for size, seconds in zip(sizes, step_seconds(sizes), strict=True):
                speeds[size] = max(speeds.get(size, 0), size / seconds)

    def smallest_fast() -> int:
        return min(size for size, speed in speeds.items() if speed >= NEARLY_AS_FAST * max(speeds.values()))

    def has_fallen_off() -> bool:
        """Two halvings in a row are far too slow, so smaller sizes will not recover."""
        return all(speeds[size] < 0.7 * max(speeds.values()) for size in sorted(speeds)[:2])

    size: int | None = largest
    while size and (size >= 2 or not speeds):
        time_in_turns([size], 1)
        if has_fallen_off():
            time_in_turns(sorted(speeds)[:2], _ROUNDS)  # it may have been a busy spell
            if has_fallen_off():
                break
        size = space.at_most(size // 2)
    time_in_turns(sorted(speeds), _ROUNDS - 1)
    for _ in range(_REFINEMENTS):
        fast = smallest_fast()
        slow = max((size for size in speeds if size < fast), default=fast)
        if (middle := space.at_most(math.sqrt(slow * fast))) is None or middle in speeds:
            break
        time_in_turns([middle, fast], _ROUNDS)
    speeds |= _play_off(step_seconds, speeds)
    return smallest_fast(), speeds


def _play_off(step_seconds: Callable[[list[int]], list[float]], speeds: dict[int, float]) -> dict[int, float]:
    """New speeds for the sizes near the top, from how they compare within each round.

    On a shared machine one size can have the only quiet moment, which the quickest step would take for merit.
    """
    best = max(speeds.values())
    sizes = sorted(size for size, speed in speeds.items() if speed >= _CONTENDS * best)
    round_seconds = sum(max(size / speeds[size], _SECONDS_PER_VISIT) for size in sizes)
    rounds = min(_PLAY_OFF_ROUNDS, int(_PLAY_OFF_SECONDS / round_seconds))
    if len(sizes) < 2 or rounds < _ROUNDS:  # steps that long average the noise by themselves
        return {}
    seen = np.array(sizes) / np.array([step_seconds(sizes) for _ in range(rounds)])
    scores = np.quantile(seen / np.quantile(seen, 0.75, axis=1, keepdims=True), 0.7, axis=0)
    return dict(zip(sizes, (best * scores / scores.max()).tolist(), strict=True))


def step_timer(workload: Workload, draw: int, progress: Progress) -> Callable[[list[int]], list[float]]:
    """Times plain steps, with batch building, compilation and warm-up left out."""
    warm: set[int] = set()

    def quickest_step(size: int) -> float:
        progress.busy(f"timing batch {size:,}")
        step = workload.train_step(size, draw)
        if size not in warm:
            warm.add(size)
            workload.device.wait(step())
        seconds: list[float] = []
        while sum(seconds) < _SECONDS_PER_VISIT:
            started = time.perf_counter()
            workload.device.wait(step())
            seconds.append(time.perf_counter() - started)
        return min(seconds)

    return lambda sizes: [quickest_step(size) for size in sizes]
