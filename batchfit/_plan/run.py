"""What is known of the user's run, as they wrote it."""

from __future__ import annotations

import enum
import math
from dataclasses import dataclass, field, replace

from batchfit._data.data import Data


@dataclass(frozen=True)
class OptimizerFacts:
    #: The names of its class and of the bases, most specific first.
    lineage: tuple[str, ...]
    #: The rate of the first parameter group, at a schedule's peak.
    rate: float | None
    has_momentum: bool = False
    #: It works out its own rate, and has none that could be scaled.
    sets_own_rate: bool = False
    #: Any further optimizers of the run, which get the same factor.
    others: tuple[OptimizerFacts, ...] = ()


class Gradient(enum.Enum):
    """What a gradient does when its batch has the same rows twice."""

    #: It grows no longer, as the rules for the rate assume.
    MEAN = enum.auto()
    SUM = enum.auto()
    #: Longer, but not twice as long.
    GROWS = enum.auto()


@dataclass(frozen=True)
class StepFacts:
    #: Why a larger batch with a scaled rate would be another recipe, as a clause.
    obstacle: str | None = None
    gradient: Gradient = Gradient.MEAN
    updates_each_batch: bool = True
    #: No rate makes up for another batch size, as with in-batch negatives.
    loss_needs_its_batch: bool = False


ASSIGNS_RATE = StepFacts("your code assigns the learning rate, which would undo its scaling")


@dataclass(frozen=True)
class Length:
    """The epochs that a run is sure to hold. 0 for a run that gives no ground for a larger batch."""

    epochs: float
    #: Why that is not simply the number of epochs that the user set.
    doubt: str = ""

    def or_stopped_after(self, epochs: float) -> Length:
        return Length(epochs, "early stopping may end the run there") if epochs < self.epochs else self


@dataclass(frozen=True)
class MovingAverage:
    """Something that is averaged over the steps of a run, and is wrong until it has had enough of them."""

    name: str
    #: The share of its old value that it keeps at each step, and the name of the argument that sets it.
    decay: float
    setting: str
    #: The argument is the other share, as the momentum of torch's BatchNorm is.
    is_set_by_new_share: bool = False
    #: It moves with each batch, not with each update.
    follows_batches: bool = False
    #: It moves at every so many steps.
    interval: int = 1


@dataclass(frozen=True)
class Sizes:
    #: Rows per device.
    batch_size: int
    effective_batch_size: int
    accumulation_steps: int

    @property
    def global_batch_size(self) -> int:
        return self.effective_batch_size // self.accumulation_steps


@dataclass(frozen=True)
class Run:
    data: Data = field(default_factory=Data)
    validation: Data | None = None
    devices: int = 1
    accumulation: int = 1
    optimizer: OptimizerFacts | None = None
    #: The step itself is looked at only where the effective batch is to change.
    step: StepFacts = StepFacts()
    #: None for a call, which is told of no epochs.
    length: Length | None = None
    averages: tuple[MovingAverage, ...] = ()
    #: The user chose validation's size for validation alone, so it is not raised.
    val_size_is_chosen: bool = False
    #: One setting sizes the batches of both training and validation.
    one_size_for_both: bool = False
    #: The rows that fit at a time, where validation keeps batches that do not.
    val_part_size: int | None = None
    #: Why the data keeps its batches is also why the step must not get parts of them.
    forbids_parts: bool = False
    search_notes: tuple[str, ...] = ()

    @property
    def rows(self) -> int | None:
        return self.data.rows

    @property
    def counted_rows(self) -> int | None:
        """The rows that an epoch is sure to have."""
        return self.data.rows or self.data.rows_at_least

    @property
    def batch_size(self) -> int | None:
        return self._per_device(self.data.batch_size)

    @property
    def val_batch_size(self) -> int | None:
        return self._per_device(self.validation.batch_size) if self.validation else None

    def _per_device(self, size: int | None) -> int | None:
        return size and max(1, size // self.devices)

    @property
    def effective_batch_size(self) -> int | None:
        size = self.data.batch_size
        return size and min(size, self.rows or size) * self.accumulation

    def sizes_at(self, batch_size: int, accumulation: int) -> Sizes:
        return Sizes(batch_size, batch_size * self.devices * accumulation, accumulation)

    def updates_per_epoch(self, sizes: Sizes) -> int | None:
        batches = self.data.batches_per_epoch(sizes.global_batch_size)
        return batches and math.ceil(batches / sizes.accumulation_steps)

    @property
    def notes(self) -> tuple[str, ...]:
        validation_notes = self.validation.notes if self.validation else ()
        return tuple(dict.fromkeys([*self.data.notes, *validation_notes, *self.search_notes]))

    def with_note(self, note: str) -> Run:
        return replace(self, search_notes=(*self.search_notes, note))

    def keeping_user_batches(self, reason: str, forbids_parts: bool = False) -> Run:
        return replace(self, data=replace(self.data, fixed=reason), forbids_parts=forbids_parts)
