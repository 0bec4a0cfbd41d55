"""Where the memory of a train step goes."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Literal

import numpy as np

from batchfit._core.errors import BatchFitError
from batchfit._core.tables import as_html, table_lines
from batchfit._core.text import printable
from batchfit._core.units import format_bytes, parse_bytes

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclasses.dataclass(frozen=True)
class TensorInfo:
    """One of a report's largest tensors.

    Attributes:
        where: The weight's name, or the layer, line and operation that made it.
        shape: Its shape at the report's batch size.
        nbytes: Its size there.
    """

    __module__ = "batchfit"

    where: str
    shape: tuple[int, ...]
    nbytes: int


@dataclasses.dataclass(frozen=True)
class Finding:
    """Something that is wrong with a step's use of memory.

    Attributes:
        kind: "model_too_large", "quadratic", "leak", "fixed_batch" or "validation_keeps".
        message: The numbers, the place, and what to do.
    """

    __module__ = "batchfit"

    kind: Literal["model_too_large", "quadratic", "leak", "fixed_batch", "validation_keeps"]
    message: str

    def __post_init__(self) -> None:
        object.__setattr__(self, "message", printable(self.message))


class Estimate(int):
    """A batch size that was worked out and did not run. It is an int, and prints as an estimate."""

    __module__ = "batchfit"

    def __repr__(self) -> str:
        return f"{int(self)} (estimate)"


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """Memory at one batch size, in bytes. A figure that could not be had is None, and `notes` says why.

    Attributes:
        batch_size: The size that was asked about.
        weights_bytes: The model's weights and buffers.
        gradients_bytes: The gradients of those that train.
        optimizer_bytes: The optimizer's state.
        activations_bytes: The most memory at any moment that is due to the rows, the batch itself included.
        peak_bytes: The most memory in use during a step.
        peak_is_measured: False when the peak is estimated from `sizes_tried`.
        budget_bytes: The memory that a step may use.
        largest: The largest tensors, largest first.
        findings: What is wrong, if anything.
        notes: What could not be seen, and the peak of validation.
        sizes_tried: The sizes that ran and gave a reading.
        curve: (batch size, predicted peak), from 1 up in steps of a few percent.
        format_version: The version of a pickled report.
    """

    __module__ = "batchfit"

    batch_size: int
    weights_bytes: int | None
    gradients_bytes: int | None
    optimizer_bytes: int | None
    activations_bytes: int | None = None
    peak_bytes: int | None = None
    peak_is_measured: bool = False
    budget_bytes: int | None = None
    largest: tuple[TensorInfo, ...] = ()
    findings: tuple[Finding, ...] = ()
    notes: tuple[str, ...] = ()
    sizes_tried: tuple[int, ...] = ()
    curve: tuple[tuple[int, int], ...] = ()
    format_version: int = 1

    @property
    def fixed_bytes(self) -> int:
        """What no batch size changes: weights, gradients and optimizer state."""
        return sum(filter(None, (self.weights_bytes, self.gradients_bytes, self.optimizer_bytes)))

    def parts(self) -> dict[str, int | None]:
        """The bytes of each part, by name."""
        parts = {
            "weights": self.weights_bytes,
            "gradients": self.gradients_bytes,
            "optimizer state": self.optimizer_bytes,
            "activations": self.activations_bytes,
        }
        other = (self.peak_bytes or 0) - self.fixed_bytes - (self.activations_bytes or 0)
        return parts | ({"other": other} if other > 0.01 * (self.peak_bytes or 0) else {})

    def max_batch(self, memory: int | str) -> Estimate:
        """An estimate of the largest batch within `memory`, with no margin; 0 when nothing fits."""
        budget = parse_bytes(memory, total=None, name="memory")
        if budget < (self.curve[0][1] if self.curve else self.fixed_bytes):
            return Estimate(0)
        if not self.curve:
            raise BatchFitError("Too few sizes ran to tell how memory grows. Run explain() on a larger device.")
        sizes, peaks = np.array(self.curve, float).T  # a parabola outgrows NumPy's integers
        return Estimate(np.interp(budget, peaks, sizes))

    def __str__(self) -> str:
        peak = format_bytes(self.peak_bytes)
        if self.peak_bytes is not None:
            peak += " (measured)" if self.peak_is_measured else " (estimated)"
        budget = f", of {format_bytes(self.budget_bytes)} available" if self.budget_bytes else ""
        lines = [f"batchfit: peak memory at batch size {self.batch_size:,} is {peak}{budget}"]
        lines += table_lines([(name, format_bytes(size)) for name, size in self.parts().items()], right_aligned=[1])
        if tensors := [(format_bytes(tensor.nbytes), str(list(tensor.shape)), tensor.where) for tensor in self.largest]:
            lines += ["  largest tensors:", *(f"  {line}" for line in table_lines(tensors[:5], right_aligned=[0]))]
        lines += [f"  {finding.kind}: {finding.message}" for finding in self.findings]
        return printable("\n".join(lines + [f"  note: {note}" for note in self.notes]))

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return as_html(*str(self).splitlines())

    def plot(self, ax: Axes | None = None) -> Axes:
        """Plots where the memory goes, beside the peak and the budget."""
        from batchfit._core.plots import plot_parts

        return plot_parts(ax, self.parts() | {"peak": self.peak_bytes}, self.budget_bytes, self.batch_size)


class NothingFitsError(BatchFitError):
    """Not even the smallest allowed batch fits.

    Attributes:
        report: Where the memory goes, as `explain()` would say.
    """

    __module__ = "batchfit"

    def __init__(self, message: str, report: Report | None = None) -> None:
        super().__init__(message)
        self.report = report
