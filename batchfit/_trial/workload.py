"""What the search needs of a user's model, data and optimizer: a step at any size, and a way to undo it."""

import abc
import collections
import contextlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from batchfit._core.errors import InputError, NotRestoredError
from batchfit._core.report import NothingFitsError
from batchfit._plan.run import Run, Sizes
from batchfit._trial.device import Device, Step
from batchfit._trial.frames import Layers
from batchfit._trial.observation import Call, Saving, StepSeen
from batchfit._trial.oom import is_oom
from batchfit._trial.ranks import Ranks
from batchfit._trial.snapshot import Snapshot

Value = TypeVar("Value")
#: The id of each layer that has weights, with each shape of floating-point input that a step gave it.
LayerInputs = collections.Counter[tuple[int, tuple[int | None, ...]]]


@dataclass(frozen=True)
class Weight:
    where: str
    shape: tuple[int, ...]
    nbytes: int
    trainable: bool


@dataclass(frozen=True)
class Anatomy:
    """A model's parts, for reports."""

    weights: list[Weight] = field(default_factory=list)
    layers: Layers = field(default_factory=dict)
    #: The optimizer's state as it is now; None if it cannot be seen.
    optimizer_bytes: int | None = None
    #: A layer normalises by the statistics of each batch.
    has_batch_norm: bool = False
    #: Those that show without a step.
    savings: frozenset[Saving] = frozenset()


class Workload(abc.ABC):
    device: Device
    #: A workload may learn more of its run once trials are staged, and then replaces this.
    run: Run
    ranks = Ranks()
    #: Under a trainer: the object by which a second fit is known to be of the same model.
    model: Any = None
    #: What a user may change between two fits of that model: its layers' classes and attributes, and its loss.
    model_settings: Sequence[object] = ()
    #: False when the step is inference.
    trains = True
    #: Whether the run could make one update of several batches, and whether trials keep room for that.
    can_accumulate = False
    accumulates = False
    #: Whether the run can validate on a batch in parts.
    can_split = False
    #: Whether its step can be handed to the executor, and whether the run will be.
    can_recompute = False
    has_executor = False
    #: The run goes on with the same update after a step has failed, so trials need less insurance. That is not
    #: known on several ranks, where a step that talks to the others cannot be run again.
    outlives_errors = False
    #: Its trainer may divide the loss by a count over the whole update, which makes its own accumulation exact.
    promises_accumulation = False
    #: Where it is set, a train step gets its gradients from this. It takes the batch, and the step as a `Work`.
    under_step: Callable[[Any, Any], Any] | None = None

    @abc.abstractmethod
    def train_step(self, size: int, draw: int) -> Step:
        """Build the data's batch of that draw, with exactly `size` rows, and return a function that trains on it."""

    def train_once(self, size: int, draw: int) -> object:
        return self.device.run(self.train_step(size, draw))

    def train_loop(self, size: int) -> Callable[[int], object]:
        """A function that builds a draw's batch and trains on it, and keeps between its calls what a loop would."""
        return lambda draw: self.train_once(size, draw)

    def val_step(self, size: int, draw: int) -> Step:
        raise NotImplementedError("only a workload whose run validates is asked for this")

    def val_step_with_hook(self, size: int, draw: int) -> Step:
        """`val_step`, and then what the user's model does with its output, which may be to keep it."""
        return self.val_step(size, draw)

    def start_validation(self, size: int) -> None:  # noqa: B027 - optional
        """Called before each series of validation steps."""

    def layer_inputs(self, sizes: Sequence[int], draw: int) -> list[LayerInputs]:
        """The layers' inputs in train steps at two of these sizes, which have all run. Empty if unseen."""
        return []

    def note_calls(self, size: int, calls: list[Call]) -> None:  # noqa: B027 - optional
        """Adds those of the model's modules on the first draw's batch, in the order in which they end."""

    def scaled_optimizers(self) -> Sequence[Any]:
        """The first is the one whose rate the summary gives. Empty where the step's updates cannot be seen."""
        return []

    def step_seen(self, size: int, draw: int) -> StepSeen:
        raise NotImplementedError("only a workload that has optimizers to scale is asked for this")

    @abc.abstractmethod
    def save(self) -> Snapshot:
        """Everything that a step can change."""

    def staged(self) -> contextlib.AbstractContextManager[None]:
        """Surrounds all trials, and the snapshot: for set-up that the workload undoes by itself."""
        return contextlib.nullcontext()

    def ready(self) -> None:  # noqa: B027 - optional
        """Called after saving, and after each roll-back, to put the model in the mode for trials."""

    def prepare_further(self) -> bool:
        """After a step has raised: whether trials can be given more of what the run will have, and tried again."""
        return False

    def with_what_it_needs(self, trials: Callable[[], Value]) -> Value:
        """Runs `trials`, with more of the run prepared if they raise. A failure on one rank fails them on all."""
        run = self.run
        try:
            with self.ranks.together():
                return trials()
        except Exception as error:
            if (
                isinstance(error, InputError | NothingFitsError | NotRestoredError)
                or is_oom(error)
                or not self.prepare_further()
            ):
                raise
        self.run = run
        with self.ranks.together():
            return trials()

    def batches_per_epoch(self, sizes: Sizes) -> Hashable:
        """What ranks must have in common, lest one wait for another at an epoch's end. None if it is not known."""
        return self.run.data.batches_per_epoch(sizes.global_batch_size)

    def val_batches(self, size: int) -> Hashable:
        """The count of validation's batches, which ranks must have in common too."""
        assert self.run.validation
        return self.run.validation.batches_per_epoch(size * self.run.devices)

    def regrouped_rows(self, size: int) -> tuple[Any, Sequence[Any]] | None:
        """A batch of at most `size` rows, and the same rows in batches that were collated apart, if they can be had."""
        return None

    def why_not_regrouped(self, recipe: Sizes, size: int) -> str | None:
        """None if the trainer can make the updates of `recipe` from batches of `size` rows, if the loss allows it."""
        raise NotImplementedError("only a workload that has an executor is asked for this")

    def regroups_exactly(self, recipe: Sizes, size: int) -> bool:
        """Whether each update has the very rows that it had, in batches of `size`."""
        return True

    def survives_errors(self, spare_bytes: float) -> bool:
        """Whether the run can go on after a train step has failed, if a step leaves so much memory free."""
        return True

    def order_varies(self) -> bool:
        """Whether the run compiles the step for itself, and may get its ops in another order than the trials did."""
        return False

    def forget_compiled(self) -> None:
        raise NotImplementedError("only a workload whose order varies is asked for this")

    def memory_settings(self) -> object:
        """What a step's memory depends on, beside the model, the data and the optimizer. Its `repr` counts."""
        return None

    def anatomy(self) -> Anatomy:
        return Anatomy()
