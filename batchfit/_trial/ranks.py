"""The processes of a run. Each tries sizes alone, and they meet only to agree."""

import contextlib
import dataclasses
import enum
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from batchfit._core.errors import BatchFitError, InputError, NotRestoredError
from batchfit._core.report import NothingFitsError
from batchfit._trial.oom import is_oom

Value = TypeVar("Value")


class Needs(enum.Enum):
    """What a call is for, which decides whether all ranks must make it."""

    TRAINING = enum.auto()
    INFERENCE = enum.auto()
    REPORT = enum.auto()


class Joint(enum.Enum):
    """How work ended that all ranks did with each other. It is the same on all of them."""

    RAN = enum.auto()
    OUT_OF_MEMORY = enum.auto()
    #: Their collectives were not alike, so the work was given up.
    DIVERGED = enum.auto()


@dataclasses.dataclass(frozen=True)
class _Failure:
    """What a rank hands in, at whichever meeting the others have come to, in place of a value."""

    kind: type[BatchFitError]
    message: str

    @classmethod
    def of(cls, error: Exception) -> "_Failure":
        # The kind decides whether a search is tried again, which all ranks must do or none.
        kind = next((kind for kind in (InputError, NotRestoredError) if isinstance(error, kind)), BatchFitError)
        lacks_memory = isinstance(error, NothingFitsError) or is_oom(error)
        return cls(NothingFitsError if lacks_memory else kind, f"{type(error).__name__}: {error}")


class Ranks:
    """This base is one process by itself."""

    #: The ranks that get rows of their own.
    data_parallel = 1
    is_first = True
    #: This process's place among them.
    index = 0
    #: Each holds a part of the model, so that a trial alone only stands for a real step.
    share_the_model = False
    #: No rank will come to another meeting of this `together` block.
    _have_parted = False
    notes: tuple[str, ...] = ()

    def __init__(self, notes: tuple[str, ...] = ()) -> None:
        self.notes = notes

    def _exchange(self, value: Any) -> list[Any]:
        return [value]

    def gather(self, value: Value) -> list[Value]:
        """`value` from every rank. Raises if one of them has failed instead."""
        values = self._exchange(value)
        for rank, failure in enumerate(values):
            if isinstance(failure, _Failure):
                self._have_parted = True
                raise failure.kind(f"The batch size search failed on rank {rank}. {failure.message}")
        return values

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """If the block fails on one rank it fails on all, so that none waits for ever. Not to be nested."""
        self._have_parted = False
        try:
            yield
        except Exception as error:
            if not self._have_parted:
                self._exchange(_Failure.of(error))
            raise
        self.gather(None)

    def searching(self) -> contextlib.AbstractContextManager[None]:
        """Surrounds all trials, on every rank."""
        return contextlib.nullcontext()

    def alone(self) -> contextlib.AbstractContextManager[None]:
        """Surrounds the user's code in a trial, which must not wait for a rank that has run out of memory."""
        return contextlib.nullcontext()

    def in_lockstep(self, work: Callable[[], object]) -> Joint:
        """Do `work` on every rank, with the real collectives even inside `alone`."""
        raise NotImplementedError("only ranks that share a model are asked for this")
