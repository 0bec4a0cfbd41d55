"""What one trial showed: all that the search ever looks at."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Mapping

from batchfit._core.trial import Outcome, Trial


@dataclasses.dataclass(frozen=True)
class Reading:
    """One step's use of one pool of memory, in bytes."""

    peak: int
    #: The bytes in use when the step began.
    resident: int = 0
    #: The highest use during each operation, under a key that is the same at every batch size.
    peak_by_op: Mapping[Hashable, int] = dataclasses.field(default_factory=dict)
    budget: int | None = None
    #: The share of the budget that fragmentation may take, which the search does not aim at.
    slack: float = 0.0
    #: How far, as a share, the limit moves with what was allocated before. No search can place it more closely.
    blur: float = 0.0
    #: The bytes of each tensor that the step made, under the keys of `peak_by_op`.
    tensors: Mapping[Hashable, int] = dataclasses.field(default_factory=dict)
    #: Differences up to this size mean nothing.
    noise: int = 0
    #: Going over the budget raises nothing: it swaps, or gets the process killed.
    fatal: bool = False
    #: The host's memory that the instrument took for itself.
    overhead: int = 0
    #: The largest tensor, from an instrument that does not list `tensors`.
    largest: int = 0
    #: The sum of the step's allocations, where the instrument sees each one.
    allocated: int = 0

    @property
    def over_budget(self) -> bool:
        return self.budget is not None and self.peak > self.budget


#: Pools: the device's own memory, the same under the user's limit, the host's, and what one tensor may take.
DEVICE, LIMIT, HOST, TENSOR = "device", "limit", "host", "tensor"


@dataclasses.dataclass(frozen=True)
class MeasuredTrial(Trial):
    """A trial, with what only the search needs to know of it."""

    readings: Mapping[str, Reading]
    #: It began with what earlier trials had made, such as optimizer state packed tightly at a small size.
    is_warm: bool = False
    #: It ran in an earlier search.
    is_remembered: bool = False

    @classmethod
    def of(
        cls, size: int, outcome: Outcome, steps: int, seconds: float, readings: Mapping[str, Reading], is_warm: bool
    ) -> MeasuredTrial:
        peak = readings[DEVICE].peak if DEVICE in readings else None
        return cls(size, outcome is Outcome.FITS, peak, seconds, steps, outcome.value, readings, is_warm)

    def confirms(self, size: int, steps: int) -> bool:
        """Whether it shows that a run which starts at `size` gets through that many steps."""
        return self.batch_size == size and self.fits and self.steps >= steps and not self.is_warm

    def without_readings(self) -> Trial:
        return Trial(*(getattr(self, field.name) for field in dataclasses.fields(Trial)))
