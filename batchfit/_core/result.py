"""The answer, as users get it and store it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

from batchfit._core.errors import check_format
from batchfit._core.stored import as_fields, reading, require_counts, require_factor
from batchfit._core.tables import as_html, table_lines
from batchfit._core.text import listed, printable
from batchfit._core.trial import Trial  # release 0.1.0's pickles look for it here
from batchfit._core.units import format_bytes

if TYPE_CHECKING:
    from matplotlib.axes import Axes

#: Format 2 adds `recomputed`. Format 1 is written where it says it all, so that older releases can read it too.
FORMAT_VERSION = 2
LimitedBy = Literal[
    "memory",
    "kernel_limit",
    "dataset",
    "max_batch_size",
    "min_steps_per_epoch",
    "effective_batch_size",
    "throughput",
    "quality",
    "earlier_run",
    "own_batches",
]
_LIMITS_IN_WORDS = {
    "kernel_limit": "a kernel's size limit",
    "dataset": "the size of the data set",
    "earlier_run": "the run that it continues",
    "own_batches": "your own batches",
}


@dataclasses.dataclass(frozen=True, repr=False)
class Result:
    """What a search found. It prints as a summary, and counts as its `batch_size` wherever an int is wanted.

    Attributes:
        batch_size: The rows in one pass through the model, on one device. That very size ran.
        global_batch_size: `batch_size` times the number of devices.
        max_fit: The largest size that ran. It is `batch_size` itself where the boundary was predicted and not run.
        limited_by: What kept the size from being larger.
        val_batch_size: The size for validation; None without validation data.
        accumulation_steps: The passes in one update.
        effective_batch_size: Samples per update, over all devices.
        steps_per_epoch: Updates per epoch; None if the data's length is not known.
        lr_factor: What the learning rate is multiplied by.
        learning_rate: The scaled rate, at a schedule's peak; None without an optimizer.
        trials: The trials of training, in order.
        val_trials: The trials of validation.
        base_batch_size: The effective batch that the rate was tuned for, if that is known.
        lr_reason: Why the factor is what it is; empty for inference.
        lr_rule_is_open: True when `lr_scaling="auto"` had no real optimizer to choose a rule for.
        max_lr_factor: The ceiling that the factor was held to.
        device: The name of the device that ran the trials.
        budget_bytes: The memory that a step could use, if that is known.
        throughput: (batch size, samples per second), where `objective="throughput"` measured it.
        notes: What else the summary says.
        recomputed: The names of the modules whose activations are recomputed. "" is the model itself.
    """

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
    lr_reason: str = ""
    lr_rule_is_open: bool = False
    max_lr_factor: float | None = None
    device: str = ""
    budget_bytes: int | None = None
    throughput: tuple[tuple[int, float], ...] = ()
    notes: tuple[str, ...] = ()
    recomputed: tuple[str, ...] = ()

    def __int__(self) -> int:
        return self.batch_size

    __index__ = __int__

    def __str__(self) -> str:
        return "\n".join(self._summary())

    def __repr__(self) -> str:
        return f"Result(batch_size={self.batch_size}, limited_by={self.limited_by!r}, lr_factor={self.lr_factor:.3g})"

    def _repr_html_(self) -> str:
        rows = [("batch size", "outcome", "peak", "seconds")]
        for trial in self.trials:
            peak = format_bytes(trial.peak_bytes)
            rows.append((f"{trial.batch_size:,}", trial.outcome, peak, f"{trial.seconds:.2f}"))
        trials = as_html(f"{len(self.trials)} trials", *table_lines(rows, right_aligned=(0, 2, 3)))
        return f"{as_html(*self._summary())}<details>{trials}</details>"

    def _summary(self) -> list[str]:
        limit = _LIMITS_IN_WORDS.get(self.limited_by, self.limited_by)
        if self.limited_by == "memory":
            limit += f" ({self._memory_in_words()} on {self.device})"
        lines = [f"batchfit: batch size {self.batch_size:,}, limited by {limit}"]
        if self.effective_batch_size != self.batch_size:
            parts = [f"{self.batch_size:,}"]
            if (devices := self.global_batch_size // self.batch_size) > 1:
                parts.append(f"{devices} devices")
            if self.accumulation_steps > 1:
                parts.append(f"{self.accumulation_steps:,} accumulation steps")
            is_even = self.effective_batch_size == self.global_batch_size * self.accumulation_steps
            factors = " x ".join(parts)
            lines.append(
                f"  effective batch: {self.effective_batch_size:,} {'=' if is_even else 'in at most'} {factors}"
            )
        if self.recomputed:
            lines.append(f"  recomputed: {listed([name or 'the whole model' for name in self.recomputed])}")
        if self.val_batch_size is not None:
            lines.append(f"  validation batch: {self.val_batch_size:,}")
        if self.lr_reason:
            change = "unchanged" if self.lr_factor == 1 else f"x{self.lr_factor:.3g}"
            rate = "" if self.learning_rate is None else f"{self.learning_rate:.3g}, "
            lines.append(f"  learning rate: {rate}{change} ({self.lr_reason})")
        return list(map(printable, lines + [f"  note: {note}" for note in self.notes]))

    def _memory_in_words(self) -> str:
        if not self.budget_bytes:
            return f"{self.max_fit:,} was the largest that ran"
        budget = f"a budget of {format_bytes(self.budget_bytes)}"
        peaks = {trial.batch_size: trial.peak_bytes for trial in self.trials if trial.fits}
        return f"it takes {format_bytes(peak)} of {budget}" if (peak := peaks.get(self.batch_size)) else budget

    def with_notes(self, *notes: str) -> Result:
        """A copy with more notes."""
        return dataclasses.replace(self, notes=(*self.notes, *notes))

    def to_dict(self) -> dict[str, Any]:
        """Plain values that JSON can hold; `from_dict` reads them back."""
        fields = dataclasses.asdict(self)
        fields["throughput"] = [list(pair) for pair in self.throughput]
        plain = {name: list(value) if isinstance(value, tuple) else value for name, value in fields.items()}
        if not self.recomputed:
            del plain["recomputed"]
        return {"format_version": FORMAT_VERSION if self.recomputed else 1, **plain}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Result:
        """The result that `to_dict` gave `stored` for, in this release or an earlier one."""
        with reading("This result", "Pass what to_dict() returned, or search again."):
            fields = as_fields(stored)
            check_format(fields.pop("format_version", None), "This result", FORMAT_VERSION)
            require_counts(fields, "batch_size", "global_batch_size", "accumulation_steps", "effective_batch_size")
            require_counts(fields, "max_fit")
            require_counts(fields, "val_batch_size", "base_batch_size", may_be_none=True)
            require_counts(fields, "steps_per_epoch", least=0, may_be_none=True)
            require_factor(fields, "lr_factor")
            if not 0 <= (fields["learning_rate"] or 0) < math.inf:
                raise ValueError(f"learning_rate is {fields['learning_rate']!r}")
            for name in ("trials", "val_trials"):
                fields[name] = tuple(Trial(**trial) for trial in fields[name])
            fields["throughput"] = tuple(map(tuple, fields["throughput"]))
            fields["notes"], fields["recomputed"] = tuple(fields["notes"]), tuple(fields.get("recomputed", ()))
            return cls(**fields)

    def __reduce__(self) -> tuple[Any, ...]:
        return Result.from_dict, (self.to_dict(),)

    def plot(self, ax: Axes | None = None) -> Axes:
        """Memory against batch size, with the budget and the answer, and throughput where measured."""
        from batchfit._core.plots import plot_search

        return plot_search(ax, self.trials, self.budget_bytes, self.batch_size, self.limited_by, self.throughput)
