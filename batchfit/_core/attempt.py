"""What one trial showed: all that the search ever looks at."""

from __future__ import annotations

import enum
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Reading:
    """One step's use of one pool of memory, in bytes."""

    peak: int
    #: In use when the step began.
    resident: int = 0
    #: The highest use during each operation, under a key that is the same at every batch size.
    moments: Mapping[Hashable, int] = field(default_factory=dict)
    budget: int | None = None
    #: The share of the budget that fragmentation may take, which the search does not aim at.
    slack: float = 0.0
    #: How far, as a share, the limit moves with what was allocated before. No search can place it more closely.
    blur: float = 0.0
    #: The bytes of each tensor that the step made, under the keys of `moments`.
    tensors: Mapping[Hashable, int] = field(default_factory=dict)
    #: Differences up to this size mean nothing.
    noise: int = 0
    #: Going over the budget raises nothing: it swaps, or gets the process killed.
    fatal: bool = False

    @property
    def over_budget(self) -> bool:
        return self.budget is not None and self.peak > self.budget


class Outcome(enum.Enum):
    FITS = "fits"
    OUT_OF_MEMORY = "out of memory"
    OVER_BUDGET = "over the budget"
    KERNEL_LIMIT = "past a kernel's size limit"


#: Pools: the device's own memory, the same under the user's limit, the host's, and what one tensor may take.
DEVICE, LIMIT, HOST, TENSOR = "device", "limit", "host", "tensor"


@dataclass(frozen=True)
class Attempt:
    size: int
    outcome: Outcome
    steps: int = 1
    seconds: float = 0.0
    readings: Mapping[str, Reading] = field(default_factory=dict)
    #: It began with what earlier trials had made, such as optimizer state packed tightly at a small size.
    is_warm: bool = False

    @property
    def fits(self) -> bool:
        return self.outcome is Outcome.FITS

    def confirms(self, size: int, steps: int) -> bool:
        """Whether it shows that a run which starts at `size` gets through that many steps."""
        return self.size == size and self.fits and self.steps >= steps and not self.is_warm

    @property
    def peak_bytes(self) -> int | None:
        return self.readings[DEVICE].peak if DEVICE in self.readings else None
