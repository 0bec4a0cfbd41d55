"""The protocol between the core and a framework: run a size, read memory, save and restore."""

from __future__ import annotations

import abc
import contextlib
import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeVar

from batchfit._core.attempt import Reading
from batchfit._trial import host_memory
from batchfit._trial.frames import Layers

if TYPE_CHECKING:
    from batchfit._trial.snapshot import Snapshot

Step = Callable[[], object]
Value = TypeVar("Value")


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


@dataclass
class Run:
    """What is known of the user's run. Batch sizes are per device, and rows are for all devices."""

    rows: int | None = None
    #: Where the length is not known: the rows that were counted before giving up.
    rows_at_least: int | None = None
    batch_size: int | None = None
    #: The rows of `sample=`, which is often one of the user's own batches.
    sample_rows: int | None = None
    devices: int = 1
    accumulation: int = 1
    drop_last: bool = False
    optimizer: OptimizerFacts | None = None
    #: None for a call, which is told of no epochs.
    length: Length | None = None
    averages: tuple[MovingAverage, ...] = ()
    validates: bool = False
    val_rows: int | None = None
    val_batch_size: int | None = None
    #: The user chose that size for validation alone, so it is not raised.
    val_size_is_chosen: bool = False
    #: One setting sizes the batches of both training and validation.
    one_size_for_both: bool = False
    notes: list[str] = field(default_factory=list)

    @property
    def effective_batch_size(self) -> int | None:
        if self.batch_size is None:
            return None
        rows = self.batch_size * self.devices
        return min(rows, self.rows or rows) * self.accumulation

    def batches_per_epoch(self, size: int) -> int | None:
        if self.rows is None:
            return None
        batches = self.rows / (size * self.devices)
        return max(1, math.floor(batches)) if self.drop_last else math.ceil(batches)


@dataclass(frozen=True)
class Weight:
    where: str
    shape: tuple[int, ...]
    nbytes: int
    trainable: bool


@dataclass(frozen=True)
class Made:
    """A tensor that a step made, and the span of the step's moments for which it lived."""

    key: Hashable
    where: str
    shape: tuple[int, ...]
    itemsize: float
    born: int = 0
    #: None: it outlived the step, or the framework cannot tell.
    died: int | None = None
    #: A compiler did without it at this size. At a larger one it may not.
    fused: bool = False


@dataclass(frozen=True)
class Trace:
    tensors: list[Made]
    #: Whether `born` and `died` were seen.
    has_lifetimes: bool = False
    #: What this way of looking misses.
    caveat: str | None = None


class Device:
    """Where steps run. This base is a CPU of which only the operating system can tell anything."""

    name = "CPU"
    #: Its memory is the host's.
    on_host = True
    #: Steps take memory. On torch's meta device they take none.
    is_real = True
    #: Steps are measured with the help of a profiler or a tracer, which the search can do without.
    is_instrumented = False
    #: The bytes past which one tensor ends the process.
    largest_tensor: int | None = None
    #: The share that the search will take off the largest size. A device need not allow for what that covers.
    margin = 0.0

    def total(self) -> int | None:
        return host_memory.total()

    def in_use(self) -> int | None:
        """Bytes that tensors hold now. Must be cheap, and must not wait for the device."""
        return None

    def held(self) -> int | None:
        """The same, for when it may take time."""
        return self.in_use()

    def resident(self) -> int:
        """The bytes of the model's state, on a device that keeps no count."""
        return 0

    def wait(self, returned: object) -> None:
        """Block until the device has finished a step, so that its errors surface."""

    def measure(self, step: Step) -> Reading | None:
        """Run `step` to its end, and say what it took of the device, if that can be read."""
        self.wait(step())
        return None

    def trace(self, step: Step, layers: Layers) -> Trace:
        """Run `step`, and list the tensors that it made."""
        self.wait(step())
        return Trace([], caveat="No framework was found behind the step, so its tensors cannot be listed.")

    def may_have_caused(self, error: Exception) -> bool:
        """Whether an instrument may be why the step raised `error`."""
        return "profiler" in str(error).lower()  # the step starts one of its own, and there can be only one

    def needs_warm_up(self) -> bool:
        """Whether the first step at a size, which has just run, compiled or tuned something."""
        return False

    @contextlib.contextmanager
    def trial(self, survey: bool) -> Iterator[None]:
        """Surrounds the steps at one size. A survey trial only informs the forecast, and may be instrumented."""
        yield

    def release(self) -> None:
        """Give cached memory back."""


class Workload(abc.ABC):
    """A user's model, data and optimizer, as something that can take a step at any size."""

    device: Device
    run: Run
    #: False when the step is inference.
    trains = True

    @abc.abstractmethod
    def train_step(self, size: int) -> Step:
        """Build a batch of exactly `size` rows, and return a function that trains on it."""

    def train_loop(self, size: int) -> Step:
        """A function that builds a batch and trains on it, and keeps between its calls what a loop would."""
        return lambda: self.train_step(size)()

    def val_step(self, size: int) -> Step:
        raise NotImplementedError("only a workload whose run validates is asked for this")

    @abc.abstractmethod
    def save(self) -> Snapshot:
        """Everything that a step can change."""

    @contextlib.contextmanager
    def staged(self) -> Iterator[None]:
        """Surrounds all trials, and the snapshot: for set-up that the workload undoes by itself."""
        yield

    def ready(self) -> None:  # noqa: B027 - optional
        """Called after saving, and after each roll-back, to put the model in the mode for trials."""

    def expect_accumulation(self) -> bool:
        """Make trials hold gradients from batch to batch. False if they did already, or cannot."""
        return False

    def order_varies(self) -> bool:
        """Whether the run compiles the step for itself, and may get its ops in another order than the trials did."""
        return False

    def forget_compiled(self) -> None:
        raise NotImplementedError("only a workload whose order varies is asked for this")

    def weights(self) -> list[Weight]:
        return []

    def layers(self) -> Layers:
        return {}

    def optimizer_bytes(self) -> int | None:
        """The size of the optimizer's state as it is now; None if it cannot be seen."""
        return None

    def gather(self, value: Value) -> list[Value]:
        """`value` from every process of a distributed run."""
        return [value]
