"""Finds a way in which a batch that is too large fits, by running the executor in trials."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

from batchfit._core.options import Options
from batchfit._data.nodes import Batch
from batchfit._recovery import ladder
from batchfit._recovery.attempt import Policy
from batchfit._recovery.execution import Execution
from batchfit._recovery.executor import Executor
from batchfit._recovery.parts import Part
from batchfit._recovery.way import ACCEPTING_PARTS, Evidence, Way
from batchfit._recovery.work import CannotRecoverError, DoesNotAddUpError, Work
from batchfit._search.remembered import Remembered
from batchfit._trial.reading import MeasuredTrial
from batchfit._trial.runner import Runner

Value = TypeVar("Value")
#: After a way has failed, the next aims at no more than this share of its activations.
_STEP = 0.75


class _AnswerError(Exception):
    """Ends a step that was started only to get at its `Work`."""


class Ways:
    """Tries ways to run batches of `rows` rows. `refusal` is why they must not be cut."""

    def __init__(
        self, runner: Runner, options: Options, rows: int, refusal: str | None, remembered: Remembered | None = None
    ) -> None:
        self._remembered = remembered
        self._runner, self._options, self._rows, self._refusal = runner, options, rows, refusal
        self.evidence: Evidence | None = None
        #: Each under the rows that it had in one pass.
        self.trials: list[MeasuredTrial] = []
        #: Why none fits.
        self.problem = ""

    def _executor(self, way: Way) -> Executor:
        execution = Execution(refusal=self._refusal, way=way, evidence=self.evidence)
        return Executor([], self._options.split_batch, list, execution=execution, verbose=False, policy=Policy.TRIAL)

    def ask(self, question: Callable[[Part, Work], Value]) -> Value:
        """Calls `question` from inside a train step, which is then abandoned."""

        def instead(batch: Batch, work: Work) -> None:
            if self.evidence:
                work.trust(self.evidence)
            raise _AnswerError(question(self._executor(Way()).as_part(batch, work), work))

        workload = self._runner.workload
        earlier = workload.under_step, workload.accumulates
        workload.under_step, workload.accumulates = instead, False  # FSDP gives no gradients while it accumulates
        try:
            self._runner.roll_back()
            workload.train_step(self._rows, self._runner.draw)()
        except _AnswerError as answer:
            return answer.args[0]
        finally:
            workload.under_step, workload.accumulates = earlier
            self._runner.roll_back()
        raise CannotRecoverError("The train step was not called.")

    def ask_for_evidence(self, question: Callable[[Part, Work], Evidence]) -> Evidence:
        try:
            return self.ask(question)
        except CannotRecoverError as reason:
            return Evidence(f"the step cannot be rehearsed ({str(reason).rstrip('.')})")

    def look(self, part_rows: int) -> Evidence:
        """Whether parts give the batch's update."""
        self.evidence = self.ask_for_evidence(
            lambda batch, work: ladder.evidence_for(batch, part_rows, work) if batch.rows > 1 else Evidence()
        )
        return self.evidence

    def pass_of(self, way: Way) -> tuple[int, int]:
        """The most rows in one pass, and the passes for one batch."""
        if not way.has_parts:
            return self._rows, 1
        count = self.ask(lambda batch, _: way.parts_for(batch))
        return math.ceil(self._rows / count), count

    def use(self, way: Way) -> None:
        """Runs all train steps in this way from here on."""
        self._runner.workload.under_step = functools.partial(self._run, way)
        self._runner.way = way

    def _run(self, way: Way, batch: Batch, work: Work) -> Any:
        return self._executor(way).run(batch, 0, work)

    def fits(self, way: Way) -> bool:
        rows, _ = self.pass_of(way)
        self.use(way)
        trial = self._runner.train_apart(self._rows, self._options.steps_per_trial)
        self.trials.append(dataclasses.replace(trial, batch_size=rows))
        return trial.fits

    def first_that_fits(self, part_rows: int, share: float, ceiling: int | None) -> Way | None:
        """Parts of `part_rows` rows are thought to fit, if that is not 0, and so is `share` of the activations."""
        try:
            evidence = self.look(part_rows or max(1, math.floor(self._rows * share)))
            situation = (self._rows, ceiling, bool(evidence.refusal), bool(evidence.drawback), evidence.least_rows)
            afresh = functools.partial(self._first_that_fits, part_rows, share, ceiling)
            try:
                return self._remembered.way(situation, self.trials, afresh) if self._remembered else afresh()
            except DoesNotAddUpError as reason:  # other rows than those that were compared have shown it
                self.evidence = Evidence(str(reason))
                return afresh()
        except CannotRecoverError as reason:
            self.problem = str(reason)
            return None
        finally:
            self._runner.workload.under_step = self._runner.way = None

    def _first_that_fits(self, part_rows: int, share: float, ceiling: int | None) -> Way | None:
        evidence = self.evidence or Evidence()
        way: Way | None = Way(rows=part_rows)
        if evidence.rules_out(Way()) and ceiling and ceiling < self._rows:
            way = self._within(ceiling, evidence)
        elif evidence.rules_out(Way()) or not part_rows:
            way = Way() if share >= 1 else self._after(Way(), share)
        tight: Way | None = None
        while way:
            if self.fits(way):
                if not way.recomputed or self._headroom() * (1 - self._options.margin) >= 1:
                    return way
                tight = tight or way
            way = self._after(way, min(_STEP, self._headroom() * (1 - self._options.margin)))
        return tight if tight and self.fits(tight) else None

    def _within(self, ceiling: int, evidence: Evidence) -> Way | None:
        if modules := self.ask(lambda batch, work: work.modules_within(batch, ceiling)):
            return Way(recomputed=modules, share=ceiling / self._rows)
        if not evidence.refusal and self._rows // math.ceil(self._rows / ceiling) >= evidence.least_rows:
            return Way(rows=ceiling, share=0)
        self.problem = (
            f"max_batch_size={ceiling} cannot be kept for batches of {self._rows:,} rows. Parts of that size would "
            f"make another update, since {evidence.refusal or evidence.drawback}, and the model cannot take its rows "
            f"a few at a time. Raise max_batch_size, or leave it out. {ACCEPTING_PARTS}"
        )
        return None

    def _headroom(self) -> float:
        """How many times the latest trial's own memory there is room for. 1 if it gave no reading."""
        readings = [reading for reading in self.trials[-1].readings.values() if reading.budget]
        rooms = (((one.budget or 0) - one.resident) / max(1, one.peak - one.resident) for one in readings)
        return max(0.01, min(rooms, default=math.inf if self.trials[-1].fits else 1))

    def _after(self, way: Way, ratio: float) -> Way | None:
        def following(batch: Part, work: Work) -> Way | None:
            failed = batch.split(way.parts_for(batch))[0]
            after = (
                way if ladder.is_last(way, failed, batch, work) else ladder.next_way(way, failed, batch, work, ratio)
            )
            if dataclasses.replace(after, share=way.share) != way:
                return after
            self.problem = ladder.why_none_fits(way, failed, batch, work) or ladder.on_recomputing(way, work).strip()
            return None

        return self.ask(following)
