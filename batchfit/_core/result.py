"""The answer, as users get it and store it."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from batchfit._core import display
from batchfit._core.errors import InputError

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from batchfit._plan.space import LimitedBy

FORMAT_VERSION = 1


def check_format(version: object, what: str, newest: int = FORMAT_VERSION) -> None:
    if not (isinstance(version, int) and 1 <= version <= newest):
        raise InputError(f"{what} has format version {version!r}, and this batchfit reads up to {newest}. Upgrade it.")


@dataclasses.dataclass(frozen=True)
class Trial:
    batch_size: int
    fits: bool
    peak_bytes: int | None
    seconds: float
    steps: int
    outcome: str


@dataclasses.dataclass(frozen=True, repr=False)
class Result:
    """What a search found. `batch_size` is per device, and that very size ran."""

    __module__ = "batchfit"  # pickles name the public path, which stays

    batch_size: int
    global_batch_size: int
    max_fit: int
    limited_by: LimitedBy
    val_batch_size: int | None
    accumulation_steps: int
    effective_batch_size: int
    steps_per_epoch: int | None
    lr_factor: float
    learning_rate: float | None
    trials: tuple[Trial, ...]
    val_trials: tuple[Trial, ...] = ()
    base_batch_size: int | None = None
    #: Why the factor is what it is; empty for inference.
    lr_reason: str = ""
    #: True when `lr_scaling="auto"` had no real optimizer to choose for.
    lr_rule_is_open: bool = False
    max_lr_factor: float | None = None
    device: str = ""
    budget_bytes: int | None = None
    #: (batch size, samples per second), where `objective="throughput"` measured it.
    throughput: tuple[tuple[int, float], ...] = ()
    notes: tuple[str, ...] = ()

    def __int__(self) -> int:
        return self.batch_size

    __index__ = __int__

    def __str__(self) -> str:
        return display.result_text(self)

    def __repr__(self) -> str:
        return f"Result(batch_size={self.batch_size}, limited_by={self.limited_by!r}, lr_factor={self.lr_factor:.3g})"

    def _repr_html_(self) -> str:
        return display.result_html(self)

    def with_notes(self, *notes: str) -> Result:
        return dataclasses.replace(self, notes=(*self.notes, *notes))

    def to_dict(self) -> dict[str, Any]:
        """Plain values that JSON can hold; `from_dict` reads them back."""
        fields = dataclasses.asdict(self)
        fields["throughput"] = [list(pair) for pair in self.throughput]
        plain = {name: list(value) if isinstance(value, tuple) else value for name, value in fields.items()}
        return {"format_version": FORMAT_VERSION, **plain}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Result:
        fields = dict(stored)
        check_format(fields.pop("format_version", None), "This result")
        for name in ("trials", "val_trials"):
            fields[name] = tuple(Trial(**trial) for trial in fields[name])
        fields["throughput"] = tuple(map(tuple, fields["throughput"]))
        fields["notes"] = tuple(fields["notes"])
        return cls(**fields)

    def __reduce__(self) -> tuple[Any, ...]:
        return Result.from_dict, (self.to_dict(),)

    def plot(self, ax: Axes | None = None) -> Axes:
        """Memory against batch size, with the budget and the answer, and throughput where measured."""
        from batchfit._core.plots import plot_result

        return plot_result(self, ax)
