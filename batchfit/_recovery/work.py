"""What a trainer has to do with one batch, for the executor to run it in any way."""

import abc
import contextlib
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from batchfit._core.errors import BatchFitError
from batchfit._data.nodes import Batch
from batchfit._recovery.merging import Path, Rules
from batchfit._recovery.parts import Part, Slice
from batchfit._recovery.probe import Probe, Seen
from batchfit._recovery.way import Evidence, Recomputed, Way

Context = contextlib.AbstractContextManager[object]


class CannotRecoverError(BatchFitError):
    """Raised by a `Work`. Its message is a sentence that says why."""


class DoesNotAddUpError(BatchFitError):
    """Raised by a `Work` before a backward pass that would be weighted wrongly. Its message is a clause."""


class NewPathError(BatchFitError):
    """Raised by a `Work` before the backward pass of a part that took a path through the step which is not checked."""

    def __init__(self, path: Hashable) -> None:
        self.path = path


class Work(abc.ABC):
    """One batch under a trainer's step."""

    #: False where the step makes its own updates.
    makes_one_update = True
    can_recompute = False
    #: The error that kept `modules_to_recompute` from measuring, if one did.
    survey_failure = ""
    #: Where its numbers have the loss, if `run` needs the rule for that.
    loss: Path | None = None
    #: The rows of the user's own batch, where the trainer hands this step several of those or a part of one.
    recipe_rows: int | None = None

    @property
    def goes_by_trust(self) -> bool:
        """Whether its evidence is the user's word or a search's, which is not put to the test."""
        return False

    @abc.abstractmethod
    def whole(self) -> Any:
        """The step as it is without batchfit."""

    def as_part(self, batch: Batch) -> Part:
        """Raises `CannotSplitError`."""
        return Slice.of(batch)

    def has_batch_norm(self) -> bool:
        return False

    def evidence(self, batch: Part, rows: int) -> Evidence:
        """Whether parts of that many rows add up. It looks at most once for each batch."""
        return Evidence()

    def check_path(self, part: Part, batch: Part) -> None:
        """Checks the part that raised `NewPathError`. Raises `DoesNotAddUpError` if earlier parts cannot stand."""
        raise NotImplementedError("only work that raises NewPathError is asked for this")

    def evidence_for_regrouping(self, batch: Batch, pieces: Sequence[Any]) -> Evidence:
        """`pieces` are batches that hold the rows of `batch` between them."""
        raise NotImplementedError("only a trainer whose accumulation is checked is asked for this")

    def trust(self, evidence: Evidence) -> None:  # noqa: B027 - optional
        """Go by what a search has seen, without looking again."""

    def modules_to_recompute(self, part: Part, share: float) -> tuple[tuple[Recomputed, ...], float]:
        """The modules that leave this share of the activations, or else the least, and the share left."""
        raise NotImplementedError("only work that can recompute is asked for this")

    def modules_within(self, batch: Part, rows: int) -> tuple[Recomputed, ...] | None:
        """The modules to recompute by rows, so that at most `rows` go through the model at once, or None."""
        raise NotImplementedError("only work that can recompute is asked for this")

    def recomputing(self, way: Way) -> Context:
        """Surrounds a call of `whole` or `run`."""
        return contextlib.nullcontext()

    def in_parts(self) -> Context:
        """Surrounds all that is done with a batch that does not simply run whole."""
        return contextlib.nullcontext()

    def can_rerun_whole(self) -> bool:
        """Whether `whole` may be called inside `in_parts`. If not, the batch is run as a single part."""
        return True

    def survives_errors(self) -> bool:
        """False once it is known that a failed attempt may end the run, so that none should be risked."""
        return True

    def adding_up(self, batch: Part) -> Context:
        """Surrounds the calls of `run` for one batch. It undoes them if they end in `DoesNotAddUpError`."""
        return contextlib.nullcontext()

    def probe(self) -> Probe | None:
        """None if its batches cannot be cut by length."""
        return None

    def adding_up_a_cut(self, batch: Part, seen: Seen) -> Context:
        """`adding_up` for parts that are cut by length. Their failure says nothing against other parts."""
        raise NotImplementedError("only work that has a probe is asked for this")

    def compares_numbers(self) -> bool:
        """Whether `numbers` may be called for this batch, to learn how they merge."""
        return self.makes_one_update

    def without_trace(self) -> Context:
        """Surrounds a series of calls of `numbers`, and undoes what they change."""
        return contextlib.nullcontext()

    def numbers(self, part: Part) -> Mapping[Path, float]:
        """The loss, and whatever else must be merged, of a run on `part` that makes no update."""
        return {}

    def numbers_in(self, result: Any) -> Mapping[Path, float]:
        """The loss, and whatever else must be merged, in what `run` has returned."""
        return {}

    @abc.abstractmethod
    def run(self, part: Part, batch: Part, rules: Rules) -> Any:
        """The step on one part of `batch`."""

    def after_error(self, error: Exception) -> Context:
        """Undoes what it can of the `whole` or `run` that failed. What it returns surrounds what does the rest."""
        return contextlib.nullcontext()

    @abc.abstractmethod
    def finish(self, parts: list[Part], results: list[Any], rules: Rules) -> Any:
        """What `whole` would have returned."""
