"""What a trainer has to do with one batch, for it to be run in parts."""

import abc
import contextlib
from collections.abc import Mapping
from typing import Any

from batchfit._core.errors import BatchFitError
from batchfit._recovery.merging import Path, Rules
from batchfit._recovery.parts import Part

Context = contextlib.AbstractContextManager[object]


class CannotRecoverError(BatchFitError):
    """Raised by a `Work`. Its message is a sentence that says why."""


class Work(abc.ABC):
    """What a host does with one batch."""

    #: False where each part makes an update of its own.
    makes_one_update = True
    #: Where its numbers have the loss, if `run` needs the rule for that.
    loss: Path | None = None

    @abc.abstractmethod
    def whole(self) -> Any:
        """The step as it is without batchfit."""

    def has_batch_norm(self) -> bool:
        return False

    def in_parts(self) -> Context:
        """Surrounds all calls of `numbers` and `run`."""
        return contextlib.nullcontext()

    def without_trace(self) -> Context:
        """Surrounds a series of calls of `numbers`, and undoes what they change."""
        return contextlib.nullcontext()

    def numbers(self, part: Part) -> Mapping[Path, float]:
        """The loss, and whatever else must be merged, of a run on `part` that makes no update."""
        return {}

    def numbers_in(self, result: Any) -> Mapping[Path, float]:
        """The same, of what `run` has returned."""
        return {}

    @abc.abstractmethod
    def run(self, part: Part, batch: Part, rules: Rules) -> Any:
        """The step on one part of `batch`."""

    def after_error(self, error: Exception) -> Context:
        """Notes how far `whole` or `run` got. What it returns surrounds the parts that do the rest."""
        return contextlib.nullcontext()

    @abc.abstractmethod
    def finish(self, parts: list[Part], results: list[Any], rules: Rules) -> Any:
        """What `whole` would have returned."""
