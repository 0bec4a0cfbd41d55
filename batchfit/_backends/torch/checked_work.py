"""A step that gives one loss for one backward pass, and the evidence that is gathered on it."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from batchfit._backends.torch import branches, checking, collectives, loss_graph, sharding
from batchfit._backends.torch.comparison import PROMISED, Comparison
from batchfit._backends.torch.probe import GradientProbe
from batchfit._backends.torch.reduction import Reduction
from batchfit._backends.torch.restore_point import switches_of
from batchfit._backends.torch.work import TrainingWork
from batchfit._data.batches import rows_of, shortened
from batchfit._data.nodes import Batch
from batchfit._recovery.intact import fresh
from batchfit._recovery.parts import Part, Uncut
from batchfit._recovery.probe import Probe
from batchfit._recovery.way import NO_ROW_FITS, Evidence
from batchfit._recovery.work import DoesNotAddUpError, NewPathError


def loss_in(results: dict[str, Any]) -> Any:
    return results["output"] and results["output"]["loss"]


class CheckedWork(TrainingWork):
    #: Whether a check was due at this batch. None until evidence is first asked for.
    _was_due: bool | None = None
    #: Whether the trainer hands the step a count over the whole update.
    is_given_a_count = False

    @property
    def _checks(self) -> checking.Checks:
        return self.tracked.checks

    def loss_of(self, batch: Batch) -> Any:
        return loss_in(self.forward(batch))

    def outputs_in(self, results: dict[str, Any]) -> Any:
        """The results other than the loss, whose shares are known."""
        return {name: value for name, value in results.items() if name != "output"}

    @property
    def goes_by_trust(self) -> bool:
        return self._checks.is_trusted

    def probe(self) -> Probe | None:
        is_ruled_out = self._obstacle() or self.has_batch_norm() or self.tracked.step_writes_weights
        return None if is_ruled_out else GradientProbe(self)

    def is_promised(self, loss: Any) -> bool:
        """Whether the trainer has had the loss divided by a count over the whole update."""
        return False

    def begin(self) -> None:
        super().begin()
        self._first_node = torch.autograd._get_sequence_nr()
        self._lines: set[tuple[str, int]] = set()

    @contextlib.contextmanager
    def noting_lines(self) -> Iterator[None]:
        """Surrounds a forward pass whose path will be asked for."""
        is_unasked = self._checks.is_trusted and not self._watch
        allowed = self._watch.seen.lines if self._watch else None
        lines: Any = contextlib.nullcontext(set()) if is_unasked else branches.lines_run(allowed)
        with lines as self._lines:
            yield

    def compares_numbers(self) -> bool:
        return False

    @property
    def is_checked(self) -> bool:
        """Whether this batch is one of the few that are looked at, and may take its time."""
        return bool(self._was_due)

    def trust(self, evidence: Evidence) -> None:
        checks = self._checks
        if not checks.is_from_search:
            checks.evidence, checks.is_trusted, checks.is_from_search = evidence, True, True

    def evidence(self, batch: Part, rows: int) -> Evidence:
        checks = self._checks
        if self._was_due is None:
            self._was_due = checks.is_due() and not checks.is_from_search
            if self._was_due and (obstacle := self._obstacle()):
                checks.refuse(obstacle)
            elif self._was_due and not checks.is_trusted:
                self._check(batch.chunks(rows)[0], batch)
            elif self._was_due:
                self._put_promise_before_word(batch.chunks(1)[0])
        assert checks.evidence
        return checks.evidence

    def _put_promise_before_word(self, row: Part) -> None:
        """Users call a loss a mean that the trainer has already divided by its count. Its parts are to be summed."""
        checks = self._checks
        is_open = self.is_given_a_count and checks.is_declared and checks.evidence is not PROMISED
        if is_open and self._by_promise(row) is PROMISED:
            checks.evidence = PROMISED

    def _obstacle(self) -> str | None:
        """What rules parts out, whatever the loss is."""
        if sharding.is_sharded(self.tracked.model):
            return "each part of a sharded model's batch would need the other ranks"
        return self._obstacle_to_accumulation()

    def _obstacle_to_accumulation(self) -> str | None:
        if checking.uses_cuda_graphs(self.tracked.model):
            return "a second backward pass through CUDA graphs overwrites the gradients of the first"
        gradients = self.tracked.gradients
        if gradients.have_update_hooks() or (gradients.have_gradient_hooks() and not self._checks.is_trusted):
            return "hooks on the weights act on each backward pass"
        return None

    def _check(self, part: Part, batch: Part, is_for_new_path: bool = False) -> Evidence:
        with collectives.refused():
            evidence = checking.on_samples(part, batch, self._compare)
            if evidence is checking.TOO_LARGE:
                evidence = self._on_two_rows(part.chunks(2)[0] if part.rows > 1 else part.with_a_neighbour(batch))
        return self._checks.note(evidence, is_for_new_path)

    def _on_two_rows(self, pair: Part) -> Evidence:
        """Compares two rows that do not fit as they are, with recomputing and then with shorter rows."""

        def on_shorter_rows(batch: Batch, pieces: Sequence[Any], rows: Sequence[int]) -> Evidence:
            return self._compare(shortened(batch), list(map(shortened, pieces)), rows)

        with self.tracked.recomputing(self.modules_to_recompute(pair, 0)[0]):
            if (evidence := checking.on_samples(pair, pair, self._compare)) is not checking.TOO_LARGE:
                return evidence
            # A language model's logits are outside every module, and follow the length of its rows.
            if not (evidence := checking.on_samples(pair, pair, on_shorter_rows)).refusal:
                return dataclasses.replace(evidence, may_regroup=False)
        return self._by_promise(pair.chunks(1)[0])

    def _by_promise(self, row: Part) -> Evidence:
        def look() -> Evidence:
            with self.rehearsal():
                loss = self.loss_of(fresh(row.batch))
                return PROMISED if loss is not None and self.is_promised(loss) else Evidence()

        with self.tracked.recomputing(self.modules_to_recompute(row, 0)[0]):
            evidence = checking.evidence_of(look)
        return (
            NO_ROW_FITS if evidence is checking.TOO_LARGE else PROMISED if evidence is PROMISED else checking.TOO_LARGE
        )

    def _compare(self, batch: Batch, pieces: Sequence[Any], rows: Sequence[int]) -> Evidence:
        tracked, checks = self.tracked, self._checks
        comparison = Comparison(self, tracked.named, tracked.gradients.weights, checks.counts_vary)
        with self.rehearsal():
            try:
                evidence = comparison.evidence(batch, pieces, rows)
            except DoesNotAddUpError as reason:
                evidence = Evidence(str(reason))
        checks.counters = comparison.counters
        if comparison.has_dormant_term or not branches.can_be_seen():
            checks.look_again()
        return Evidence("each forward pass changes weights") if tracked.step_writes_weights else evidence

    def evidence_for_regrouping(self, batch: Batch, pieces: Sequence[Any]) -> Evidence:
        if obstacle := self._obstacle_to_accumulation():
            return Evidence(obstacle)
        self._put_promise_before_word(Uncut(pieces[-1], ""))
        if self._checks.evidence:
            return self._checks.evidence

        def compare() -> Evidence:
            return checking.evidence_of(lambda: self._compare(batch, pieces, list(map(rows_of, pieces))))

        if (evidence := compare()) is checking.TOO_LARGE:
            with self.tracked.recomputing(self.modules_to_recompute(Uncut(batch, ""), 0)[0]):
                evidence = compare()
        return self._by_promise(Uncut(pieces[-1], "")) if evidence is checking.TOO_LARGE else evidence

    def check_path(self, part: Part, batch: Part) -> None:
        if obstacle := self._obstacle():
            self._checks.refuse(obstacle)
        elif refusal := self._check(part, batch, is_for_new_path=True).refusal:
            obstacle = refusal
        if obstacle:
            raise DoesNotAddUpError(obstacle)

    def _reduction_for(self, loss: Any) -> Reduction:
        """Raises unless the path that led to `loss` has been checked, and parts may stand."""
        checks = self._checks
        if not checks.is_trusted:
            outline, nodes = loss_graph.outline_of(loss), torch.autograd._get_sequence_nr() - self._first_node
            path = nodes, outline.terms, frozenset(self._lines), self.start and self.start.changes()
            switches = switches_of(self.tracked.named.modules())
            if checks.for_path(path, (outline.coefficients, switches)) is None:
                raise NewPathError((path, outline.coefficients, switches))
        assert checks.evidence
        if checks.evidence.refusal:
            raise DoesNotAddUpError(checks.evidence.refusal)
        return checks.evidence.reduction
