"""The record of one trial."""

import dataclasses
import enum


class Outcome(enum.StrEnum):
    FITS = "fits"
    OUT_OF_MEMORY = "out of memory"
    OVER_BUDGET = "over the budget"
    KERNEL_LIMIT = "past a kernel's size limit"


@dataclasses.dataclass(frozen=True)
class Trial:
    """Steps that were run at one batch size.

    Attributes:
        batch_size: The rows of each step, on one device.
        fits: Whether the steps completed within the budget.
        peak_bytes: The most memory in use on the device; None if the steps failed or it cannot be read.
        seconds: How long the trial took, compiling included.
        steps: How many steps it was to run.
        outcome: "fits", "out of memory", "over the budget" or "past a kernel's size limit".
    """

    __module__ = "batchfit"

    batch_size: int
    fits: bool
    peak_bytes: int | None
    seconds: float
    steps: int
    outcome: str
