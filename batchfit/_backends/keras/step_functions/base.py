"""What the executor needs of a model's function."""

import abc
import contextlib
import enum
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import keras

from batchfit._backends.keras import checking, internals, layer_internals, steps, updates
from batchfit._backends.keras.isolation import SMALL_BYTES
from batchfit._backends.keras.survey import Survey
from batchfit._backends.keras.terms import Term, terms_noted
from batchfit._data.nodes import Batch
from batchfit._recovery.parts import Part, Slice
from batchfit._recovery.way import Recomputed
from batchfit._recovery.work import CannotRecoverError, DoesNotAddUpError

HALF_UPDATED = "It failed after an optimizer had begun to update the weights."
DONATED = (
    "XLA has given the weights' memory to the step that failed, as there was no room to keep them beside it. "
    "Use a larger margin, or a memory_limit."
)
Run = Callable[[Any], Any]


class Protection(enum.Enum):
    """XLA gives the memory of the weights and the optimizer's state to a train step, so a failure would lose them."""

    NONE = enum.auto()
    #: The step writes the new state beside the old.
    KEEPS_STATE = enum.auto()
    #: One program gives the gradients and uses nothing up. A second, which needs next to no memory, makes the update.
    UPDATES_APART = enum.auto()

    @classmethod
    def within(cls, spare_bytes: float, model: keras.Model) -> "Protection":
        """The fastest for which a step leaves room. The model's optimizers are built."""
        weights = sum(map(internals.variable_bytes, model.trainable_variables))
        slots = (slot for optimizer in updates.outer_optimizers(model) for slot in optimizer.variables)
        if weights + sum(map(internals.variable_bytes, slots)) <= spare_bytes:
            return cls.KEEPS_STATE
        return cls.UPDATES_APART if weights <= spare_bytes and can_update_apart(model) else cls.NONE


def can_update_apart(model: keras.Model) -> bool:
    return not (checking.overridden_methods(model) or steps.has_custom_function(model, "train"))


class Pass(NamedTuple):
    """A train step without its update."""

    logs: Any
    gradients: Any
    #: What the loss divided by, if that was asked for.
    count: Any


class Diverted(threading.local):
    """Takes the update out of a step. Each of TensorFlow's replicas has a thread of its own."""

    share: Any = 1

    def __init__(self) -> None:
        self.updates: list[updates.Update] = []

    def __call__(self, update: updates.Update) -> Any:
        self.updates.append(update)
        return update.unchanged


class StepFunction(abc.ABC):
    """Stands for `original`, the model's function of that kind. A trial has none."""

    #: Its logs are then running means, and the last part's speak for all.
    uses_metrics = True
    protection = Protection.NONE
    recomputed: tuple[Recomputed, ...] = ()
    #: Whether the next batch may be drawn while this one runs.
    may_read_ahead = False
    _is_apart = False

    def __init__(self, model: keras.Model, kind: str, original: Callable[..., Any] | None) -> None:
        self.model, self.kind, self.original = model, kind, original
        self.optimizers = updates.outer_optimizers(model) if kind == "train" else []
        self.uses_xla = steps.is_jit_compiled(model) and keras.backend.backend() != "torch"
        self.is_built_in_step = not checking.overridden_methods(model)
        # Each compiled program holds memory, so those of ways that were left are dropped.
        self._programs = functools.lru_cache(maxsize=4)(lambda make, _way: make())

    def _program(self, make: Callable[[], Callable[..., Any]], *variant: object) -> Callable[..., Any]:
        return self._programs(make, (self.recomputed, self._is_apart, variant))

    @contextlib.contextmanager
    def compiled_apart(self) -> Iterator[None]:
        """Keeps programs that are compiled for a temporarily changed model from serving the run."""
        self._is_apart = True
        try:
            yield
        finally:
            self._is_apart = False

    @abc.abstractmethod
    def call(self, arguments: tuple[Any, ...], run: Run) -> Any:
        """What `original(*arguments)` returns, where `run(batch)` gives a batch's logs or outputs."""

    @abc.abstractmethod
    def in_trial(self, batch: Batch, run: Run) -> Any:
        """Runs one batch through `run`, on the model's variables as they are."""

    @abc.abstractmethod
    def whole(self, batch: Batch) -> Any:
        """The step, with the layers in `recomputed` recomputed."""

    @abc.abstractmethod
    def without_update(self, batch: Batch, shares: Sequence[float], counts: bool) -> Pass:
        """The gradients are multiplied by the share, of which each batch in `local_batches` has one."""

    @abc.abstractmethod
    def added(self, total: Any, gradients: Any, weight: float) -> Any:
        """`total` is None at first. It stays whole if this fails."""

    @abc.abstractmethod
    def update(self, gradients: Any, factor: float) -> None:
        """The call of the optimizer that `without_update` has left out."""

    @abc.abstractmethod
    def survey(self, batch: Batch) -> Survey: ...

    @abc.abstractmethod
    def values_of(self, variables: Sequence[Any]) -> list[Any]:
        """Later steps do not change them."""

    def set_values(self, variables: Sequence[Any], values: Sequence[Any]) -> None:
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)

    def reset_metrics(self) -> None:
        metrics = self.model.metrics_variables if self.kind != "predict" else []
        self.set_values(metrics, [keras.ops.zeros(variable.shape, variable.dtype) for variable in metrics])

    @contextlib.contextmanager
    def undoing_failed_parts(self) -> Iterator[None]:
        as_it_was = self.left_as_it_is()
        try:
            yield
        except DoesNotAddUpError:
            with as_it_was:
                raise

    def reading(self) -> contextlib.AbstractContextManager[object]:
        """A context in which the model's variables have their present values."""
        return contextlib.nullcontext()

    def as_part(self, batch: Batch) -> Part:
        return Slice.of(batch)

    def local_batches(self, batch: Batch) -> Sequence[Any]:
        """The shares of a batch that each have a loss of their own."""
        return [batch]

    def left_as_it_is(self) -> contextlib.AbstractContextManager[object]:
        """Surrounds steps that make no update, and restores what they change."""
        small = [
            one for one in internals.untrained_variables(self.model) if internals.variable_bytes(one) <= SMALL_BYTES
        ]
        stack, known = contextlib.ExitStack(), [*small, *self.model.metrics_variables]
        stack.callback(self._restore, known, self.values_of(known))
        return stack

    def _restore(self, variables: Sequence[Any], values: Sequence[Any]) -> None:
        """Metrics that were made since the values were read start from nothing."""
        known = set(map(id, variables))
        new = [variable for variable in self.model.metrics_variables if id(variable) not in known]
        self.set_values([*variables, *new], [*values, *(keras.ops.zeros(one.shape, one.dtype) for one in new)])

    def before_step(self, updates: bool = True) -> None:  # noqa: B027 - optional
        """Note what `go_back` needs."""

    @abc.abstractmethod
    def go_back(self, error: Exception) -> None:
        """Undoes the step that raised `error`. Raises `CannotRecoverError`."""

    def has_updated(self) -> bool:
        """Whether the step failed only after its update."""
        return False

    @contextlib.contextmanager
    def _diverting(self, counts: bool) -> Iterator[tuple[Diverted, list[Term]]]:
        """Keras's own step has its loss multiplied by the share, so half precision overflows as for the whole batch."""
        diverted, terms, optimizer = Diverted(), list[Term](), self.model.optimizer
        with contextlib.ExitStack() as stack:
            stack.enter_context(updates.intercepted(self.model, diverted))
            if counts:
                stack.enter_context(terms_noted(terms))
            if self.is_built_in_step:
                scale = optimizer.scale_loss

                def scale_loss(loss: Any) -> Any:
                    return scale(loss * keras.ops.cast(diverted.share, loss.dtype))

                stack.enter_context(layer_internals.replaced(optimizer, "scale_loss", scale_loss))
            yield diverted, terms

    def _the_update(self, diverted: Diverted) -> updates.Update:
        if len(diverted.updates) != 1:
            raise CannotRecoverError("Its train_step does not call an optimizer once, so its parts cannot be added up.")
        return diverted.updates.pop()
