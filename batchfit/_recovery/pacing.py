"""Chooses how many rows each call of an inference function gets, from what earlier calls took."""

import dataclasses
import math

from batchfit._recovery.capacity import relative_memory

#: How fast batches grow while there is room.
_GROWTH = 4
#: A size that has failed is tried again after so many calls. It doubles with each failure.
_FIRST_WAIT = 4


@dataclasses.dataclass
class _Limit:
    #: Rows times the weight of the heaviest, to which a step may pad them all.
    load: float
    heaviest: int
    wait: int = _FIRST_WAIT // 2
    calls_to_wait: int = 0


class Pacing:
    """Rows whose weights are within a factor of two share a limit, so a heavy stretch does not slow the light ones."""

    def __init__(self, most_rows: int) -> None:
        self._most_rows = most_rows
        self._limits: dict[int, _Limit] = {}

    def rows_for(self, heaviest: int) -> int:
        """The most that a batch may have, if its heaviest row weighs that."""
        if not self._limits:
            return 1
        nearest = min(self._limits, key=lambda level: (abs(level - heaviest.bit_length()), level))
        limit = self._limits[nearest]
        # Much lighter rows may have costs that do not follow their weight.
        rows = limit.load / limit.heaviest / max(1 / 2, relative_memory((1, heaviest), (1, limit.heaviest)))
        return max(1, min(self._most_rows, math.floor(rows + 1e-9)))

    def _limit_for(self, heaviest: int) -> _Limit:
        return self._limits.setdefault(heaviest.bit_length(), _Limit(self.rows_for(heaviest) * heaviest, heaviest))

    def note_success(self, rows: int, heaviest: int, headroom: float) -> None:
        """There was room for `headroom` times the memory that the call took."""
        limit, load = self._limit_for(heaviest), rows * heaviest
        limit.calls_to_wait -= 1
        limit.heaviest = max(limit.heaviest, heaviest)
        if headroom < 1:
            limit.load = min(limit.load, load * headroom)
        elif limit.calls_to_wait <= 0:
            has_failed = limit.wait >= _FIRST_WAIT
            # Memory may grow with the square of the rows too.
            limit.load = max(limit.load, load * min(2 if has_failed else _GROWTH, math.sqrt(headroom)))
            limit.load = max(limit.load, load + heaviest if headroom >= (1 + 1 / rows) else 0)

    def note_failure(self, rows: int, heaviest: int) -> None:
        limit = self._limit_for(heaviest)
        limit.load, limit.heaviest = math.ceil(rows / 2) * heaviest, max(limit.heaviest, heaviest)
        limit.wait = limit.calls_to_wait = 2 * limit.wait
