"""Checks that a model computes after the trials what it computed before them, whatever the saved copy has missed."""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from batchfit._core.errors import NotRestoredError
from batchfit._trial.observation import Call

#: A difference is looked at this many times, since chance that cannot be seeded may seldom show.
_MOST_LOOKS = 32
#: The first of these looks say nothing of noise: a state that each call moves has yet to settle.
_SETTLING_LOOKS = 8
_BEYOND_NOISE = 4
_WIDEST_ROUNDING = 0.03


def _are_equal(one: np.ndarray, other: np.ndarray) -> bool:
    return np.array_equal(one, other, equal_nan=True)


def _distance(one: Call, other: Call) -> float:
    if one.outputs.shape != other.outputs.shape:
        return math.inf
    first, second = (np.nan_to_num(call.outputs, posinf=0, neginf=0) for call in (one, other))
    return float(np.linalg.norm(first - second))


def _first_changed(before: Sequence[Call], now: Sequence[Call]) -> int | None:
    """The place of the first call that differs, if it got the same inputs and differs by more than rounding."""
    for place, (then, call) in enumerate(zip(before, now, strict=False)):
        if (call.name, call.generators) != (then.name, then.generators):
            return None
        if not _are_equal(call.outputs, then.outputs):
            size = np.linalg.norm(np.nan_to_num(then.outputs, posinf=0, neginf=0))
            is_rounding = _distance(then, call) <= min(_WIDEST_ROUNDING, math.sqrt(then.epsilon)) * size
            return place if _are_equal(call.inputs, then.inputs) and not is_rounding else None
    return None


def require_unchanged(before: Sequence[Call], look: Callable[[], Sequence[Call]]) -> None:
    """`look` puts the saved copy back, and runs the rows that gave `before`."""
    seen: list[Call] = []
    place, nearest = None, math.inf
    for _ in range(_MOST_LOOKS):
        found = _first_changed(before, now := look())
        if found is None or place not in (None, found):
            return
        place = found
        seen.append(now[place])
        nearest = min(nearest, _distance(before[place], now[place]))
        noise = max(itertools.starmap(_distance, itertools.pairwise(seen[_SETTLING_LOOKS:])), default=0)
        if nearest <= _BEYOND_NOISE * noise:
            return
    raise NotRestoredError(
        f"The trials have changed the model: {seen[0].name} gives another result for the same rows than it did before "
        "them, so it keeps state that batchfit does not save. Make the model anew, and pass the objects that hold that "
        "state as state=[...], or keep it in a buffer."
    )
