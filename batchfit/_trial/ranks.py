"""The processes of a run. Each tries sizes alone, and they meet only to agree."""

import contextlib
from collections.abc import Callable
from typing import TypeVar

from batchfit._core.errors import BatchFitError
from batchfit._core.report import NothingFitsError

Value = TypeVar("Value")


class Ranks:
    """This base is one process by itself."""

    def gather(self, value: Value) -> list[Value]:
        """`value` from every rank."""
        return [value]

    def searching(self) -> contextlib.AbstractContextManager[None]:
        """Surrounds all trials, on every rank."""
        return contextlib.nullcontext()

    def together(self, work: Callable[[], Value]) -> Value:
        """Do `work` on every rank. If it fails on one it fails on all, so that none waits for ever."""
        try:
            value = work()
        except Exception as error:
            self.gather((isinstance(error, NothingFitsError), f"{type(error).__name__}: {error}"))
            raise
        failures: list[tuple[bool, str] | None] = self.gather(None)
        for rank, failure in enumerate(failures):
            if failure:
                nothing_fits, message = failure
                kind = NothingFitsError if nothing_fits else BatchFitError
                raise kind(f"The batch size search failed on rank {rank}. {message}")
        return value
