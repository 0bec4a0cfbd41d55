"""Foresees the memory that the profiler would take for its own records of a step."""

import dataclasses

from batchfit._trial import host_memory

_MOST_BYTES, _SHARE_OF_ROOM = 64 << 20, 1 / 16


def are_affordable(nbytes: float) -> bool:
    """The profiler aborts the process if it cannot allocate."""
    return nbytes <= min(_MOST_BYTES, _SHARE_OF_ROOM * host_memory.room().nbytes)


@dataclasses.dataclass
class Records:
    """Bytes by batch size, for one kind of step."""

    profiled: dict[int, int] = dataclasses.field(default_factory=dict)
    counted: dict[int, int] = dataclasses.field(default_factory=dict)
    #: The step does not run while its ops are counted.
    cannot_be_counted: bool = False

    def foreseen(self, size: int) -> float | None:
        """None where the step's ops must be counted first."""
        for seen in (self.profiled, self.counted):
            if size in seen:
                return seen[size]
        for seen in (self.profiled, self.counted):
            if len(seen) > 1:  # a loop over the rows adds ops with each row
                small, large = min(seen), max(seen)
                return seen[large] + max(0, seen[large] - seen[small]) * max(0, size - large) / (large - small)
        for known_size, nbytes in (self.profiled or self.counted).items():
            at_most = nbytes * max(1, size / known_size)
            if are_affordable(at_most) or not are_affordable(nbytes):
                return at_most
        return 0 if self.cannot_be_counted else None
