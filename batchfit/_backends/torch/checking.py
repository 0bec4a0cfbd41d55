"""When a loss is checked: before its first parts, at growing intervals, and whenever its graph takes a new path."""

import dataclasses
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from batchfit._backends.torch import collectives, compiling
from batchfit._backends.torch.comparison import NO_GRADIENT, Attribute
from batchfit._backends.torch.reduction import Reduction
from batchfit._core.text import in_one_line
from batchfit._recovery.parts import Part
from batchfit._recovery.way import Evidence
from batchfit._recovery.work import CannotRecoverError, DoesNotAddUpError
from batchfit._trial.oom import Verdict, classify, drop_tracebacks, poisons_the_device

#: Each interval between checks is this many times the one before.
_GROWTH = 4
#: Where rows give no gradient, as when their mask is empty, so many other samples are tried.
_SAMPLES = 4
TALKS_TO_RANKS = "the step talks to the other ranks"
TOO_LARGE = Evidence("not even two rows fit together, so they cannot be compared with their parts", is_final=False)
#: Runs a step on a batch and on its pieces, which have so many rows.
Compare = Callable[[Any, Sequence[Any], Sequence[int]], Evidence]


def evidence_of(compare: Callable[[], Evidence]) -> Evidence:
    """A step that fails on some rows cannot be run on them."""
    callers_error = sys.exception()
    try:
        return compare()
    except collectives.TalksToRanksError:
        return Evidence(TALKS_TO_RANKS)
    except DoesNotAddUpError as reason:
        return Evidence(str(reason))
    except Exception as error:
        if poisons_the_device(error) or isinstance(error, CannotRecoverError):
            raise
        drop_tracebacks(error, ignoring=callers_error)
        if classify(error, ignoring=callers_error) is not Verdict.UNRELATED:
            return TOO_LARGE
        return Evidence(f"the step fails on a part ({type(error).__name__}: {in_one_line(error):.120})")


def on_samples(part: Part, batch: Part, compare: Compare) -> Evidence:
    """`part`, or as much of it as fits. Failing a gradient from that, other rows of the batch."""
    sample = part if part.rows > 1 else part.with_a_neighbour(batch)
    others = [other for other in batch.chunks(sample.rows)[1:] if other.rows > 1][:_SAMPLES]
    while True:
        pieces = sample.unevenly()
        batches, rows = [piece.batch for piece in pieces], [piece.rows for piece in pieces]
        evidence = evidence_of(lambda: compare(sample.batch, batches, rows))  # noqa: B023 - it is called at once
        if evidence is TOO_LARGE and sample.rows > 2:
            sample = sample.chunks(max(2, sample.rows // 2))[0]
        elif evidence.is_final or evidence is TOO_LARGE or not others:
            return evidence
        else:
            sample = others.pop()


def uses_cuda_graphs(model: torch.nn.Module) -> bool:
    """A second backward pass through one overwrites the gradients of the first."""
    if any(config.get("triton.cudagraphs") for config in compiling.configs_of(model)):
        return True
    trees = sys.modules.get("torch._inductor.cudagraph_trees")
    return bool(trees and torch.cuda.is_initialized() and trees.get_manager(torch.cuda.current_device(), False))


class Checks:
    """What has been seen of one step's loss in a run."""

    def __init__(self, declared: Reduction | None) -> None:
        self.evidence: Evidence | None = None
        #: Nothing is looked at: the user has given their word, or a search has looked.
        self.is_declared = self.is_trusted = declared is not None
        self.is_from_search = False
        if declared:
            self.evidence = Evidence(may_regroup=declared.count_of is None, reduction=declared)
        self.counters: list[Attribute] = []
        self.counts_vary = False
        self._by_path: dict[Hashable, Evidence] = {}
        self._coefficients: set[Hashable] = set()
        self._interval, self._batches_to_wait = 1, 0
        #: The batch that was checked last is the present one, so the path that it takes has been seen.
        self._covers_next_path = False
        #: The operations that ended in the loss at first, where no check can follow a change.
        self.trusted_terms: Hashable = None

    def is_due(self) -> bool:
        """Called once for each batch that needs evidence."""
        self._batches_to_wait -= 1
        is_refused = self.evidence is not None and self.evidence.refusal and self.evidence.is_final
        if self._batches_to_wait > 0 or is_refused:
            return False
        self._batches_to_wait, self._interval = self._interval, self._interval * _GROWTH
        return True

    def look_again(self) -> None:
        self._interval, self._batches_to_wait = 1, 0

    def note(self, evidence: Evidence, is_for_new_path: bool) -> Evidence:
        """Rows that could not tell leave standing what others have told, on the paths that those took."""
        has_run = evidence.is_final or evidence is NO_GRADIENT
        if evidence.is_final and not is_for_new_path:
            self._by_path.clear()
        if evidence.is_final or self.evidence is None or (is_for_new_path and not has_run):
            self.evidence = evidence
        if not evidence.is_final and (self.evidence.refusal or is_for_new_path):
            self.look_again()
        self._covers_next_path = has_run
        return self.evidence

    def defer(self) -> None:
        """Reads the loss's counts from each part from now on, after a batch whose counts did not follow its rows."""
        assert self.evidence
        self.evidence = dataclasses.replace(
            self.evidence, may_regroup=False, reduction=self.evidence.reduction.deferred()
        )
        self.counts_vary, self._covers_next_path = True, True
        self._by_path.clear()

    def refuse(self, reason: str) -> None:
        self.evidence = Evidence(reason)

    def for_path(self, path: Hashable, coefficients: Hashable) -> Evidence | None:
        """None for a new one. A coefficient that has changed may go on growing, so the intervals start again."""
        if self._coefficients and coefficients not in self._coefficients:
            self._interval, self._batches_to_wait = _GROWTH, 1
        self._coefficients.add(coefficients)
        if self._covers_next_path and self.evidence:
            self._by_path[path, coefficients] = self.evidence
        self._covers_next_path = False
        if not (self.evidence and self.evidence.refusal):
            self.evidence = self._by_path.get((path, coefficients), self.evidence)
        return self._by_path.get((path, coefficients))
