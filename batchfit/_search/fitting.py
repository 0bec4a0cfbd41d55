"""Makes a recipe fit under the executor: the batches that the trainer draws, and the way in which each is run.

The trainer draws the recipe's own batches wherever it can. It is given others, with an accumulation to match, only to
merge accumulation steps, or where parts cannot serve. Both need the same evidence as parts.
"""

import dataclasses
import math

from batchfit._core.errors import InputError, warn
from batchfit._core.report import NothingFitsError
from batchfit._core.units import counted
from batchfit._data.batches import nbytes
from batchfit._data.data import Harm, Mismatch
from batchfit._explain.nothing_fits import nothing_fits
from batchfit._explain.reports import report_after
from batchfit._plan.history import Request
from batchfit._plan.run import Run, Sizes
from batchfit._plan.space import Space, divisors
from batchfit._recovery.execution import Execution
from batchfit._recovery.parts import Part, Uncut
from batchfit._recovery.way import ACCEPTING_PARTS, Evidence, Way
from batchfit._recovery.work import Work
from batchfit._search import agreement, in_parts, long_row, user_batches
from batchfit._search.bracket import Found
from batchfit._search.remembered import Remembered
from batchfit._search.ways import Ways
from batchfit._trial import host_memory, meter
from batchfit._trial.forecast import Forecast
from batchfit._trial.runner import Runner

#: A batch that the user has not asked for may take this share of the device. The host holds several, read ahead.
_OF_THE_DEVICE, _OF_THE_HOST = 1 / 4, 1 / 32
_MOST_COMPARED_ROWS = 32


@dataclasses.dataclass(frozen=True)
class Fitted:
    #: At the size of the batches that the trainer draws.
    found: Found
    execution: Execution
    #: The most rows in one pass through the model, and the passes for one of those batches.
    passes: tuple[int, int]


def recipe_of(request: Request, run: Run, space: Space) -> Sizes:
    """The batches that the loss is to see."""
    user_size, kept = run.batch_size or 1, request.kept
    per_update = space.divides or user_size * run.accumulation
    if per_update == user_size * run.accumulation:
        return run.sizes_at(user_size, run.accumulation)
    if kept and kept.accumulation_steps == run.accumulation and per_update % kept.batch_size == 0:
        return run.sizes_at(kept.batch_size, per_update // kept.batch_size)
    return run.sizes_at(per_update, 1)


class Fitting:
    """`found` is the size that fits without the executor, on the rank with the least room. None if none does."""

    def __init__(
        self, runner: Runner, request: Request, space: Space, found: Found | None, remembered: Remembered
    ) -> None:
        self._remembered = remembered
        self._runner, self._request, self._space, self._found = runner, request, space, found
        self._workload, self._run, self._options = runner.workload, runner.workload.run, request.search_options
        self._gather, self._size = runner.workload.ranks.gather, found.size if found else 0
        self._recipe = recipe_of(request, self._run, space)
        self._refusal = in_parts.refusal(runner, self._options)
        self._problem = ""

    def fitted(self) -> Fitted | Mismatch:
        """A `Mismatch` is why the run must keep the user's own batches."""
        run, rows = self._run, self._recipe.batch_size
        if run.data.fixed and rows != run.batch_size:
            return self._accumulated(run.batch_size or 1) or self._refuse_effective_batch()
        if rows != run.batch_size and (mismatch := self._mismatch_at(rows)):
            if mismatch.harm is Harm.FAILURE or rows % (run.batch_size or 1) == 0:
                return mismatch
            warn(f"your own batch size of {run.batch_size:,} cannot be kept here, though {mismatch.reason}")
        if self._size >= rows:
            return self._merged()
        smaller = max((size for size in divisors(rows) if size <= self._size), default=0)
        if smaller and self._prefers_accumulation(smaller) and (fitted := self._accumulated(smaller)):
            return fitted
        fitted = self._in_a_way(rows) if self._can_be_held(_OF_THE_HOST * 8, 1) else None
        return fitted or (self._accumulated(smaller) if smaller else None) or self._refuse()

    def _mismatch_at(self, size: int, is_exact: bool = False) -> Mismatch | None:
        mismatch = user_batches.mismatch_at(self._runner, size, is_exact)
        unequal = agreement.unequal_steps_at(self._workload, self._space, size)
        return next(filter(None, self._gather(mismatch or unequal)), None)

    def _as_found(self, size: int, execution: Execution, *notes: str) -> Fitted:
        assert self._found
        found = dataclasses.replace(self._found, size=size, notes=(*self._found.notes, *notes))
        return Fitted(found, dataclasses.replace(execution, refusal=self._refusal), (size, 1))

    def _merged(self) -> Fitted | Mismatch:
        recipe = self._recipe
        steps = max(count for count in divisors(recipe.accumulation_steps) if count * recipe.batch_size <= self._size)
        if steps == 1:
            return self._as_found(recipe.batch_size, Execution())
        size = steps * recipe.batch_size
        evidence = self._regrouping(size)
        if reason := evidence.refusal or (evidence.drawback if evidence.least_rows > 1 else None):
            return Mismatch(reason)
        # The run takes a merged batch apart again when it has to, and checks it as it would parts.
        parts = self._agreed(Ways(self._runner, self._options, size, self._refusal).look(size))
        if parts.refusal and not evidence.is_promised:
            return Mismatch(parts.refusal)
        return self._as_found(size, Execution(recipe=recipe, evidence=evidence if parts.refusal else None))

    def _agreed(self, evidence: Evidence) -> Evidence:
        gathered = self._gather(dataclasses.replace(evidence, reduction=None))
        return next((found for found in gathered if found.refusal), evidence)

    def _regrouping(self, size: int) -> Evidence:
        """Whether batches of `size` rows, with the trainer's accumulation, make the recipe's updates."""
        workload, run = self._workload, self._run
        if reason := next(filter(None, self._gather(workload.why_not_regrouped(self._recipe, size))), None):
            return Evidence(reason)
        is_user_recipe = self._recipe.batch_size == run.batch_size
        is_accepted = self._options.loss_reduction != "auto" and size < self._recipe.batch_size
        if is_user_recipe and not (is_accepted or workload.regroups_exactly(self._recipe, size)):
            return Evidence("other rows would be repeated to fill an epoch's last update")
        if size != run.batch_size and (mismatch := self._mismatch_at(size, is_exact=is_user_recipe)):
            return Evidence(mismatch.reason)
        rows = max(2, min(size, _MOST_COMPARED_ROWS))
        sample = None if run.data.fixed else workload.regrouped_rows(rows)

        def question(batch: Part, work: Work) -> Evidence:
            if sample:
                return work.evidence_for_regrouping(*sample)
            if isinstance(batch, Uncut) or not (run.data.trial_rows.has_other_batches or run.data.fixed):
                return Evidence("its rows cannot be compared in batches of their own")
            some = batch.chunks(rows)[0]
            return work.evidence_for_regrouping(some.batch, [piece.batch for piece in some.unevenly()])

        ways = Ways(self._runner, self._options, size if run.data.fixed else rows, self._refusal)
        evidence = ways.ask_for_evidence(question)
        if not (evidence.refusal or evidence.may_regroup):
            evidence = Evidence("the loss divides by a count that differs between batches")
        return self._agreed(evidence)

    def _can_be_held(self, of_the_host: float, of_the_device: float) -> bool:
        rows, run, runner = self._recipe.batch_size, self._run, self._runner
        if rows == run.batch_size:
            return True
        needed = nbytes(run.data.batch(max(1, self._size))) * rows / max(1, self._size)
        budget = meter.budget_of(runner.training[-1].readings, runner.device) or runner.limit or math.inf
        return all(self._gather(needed <= min(of_the_host * host_memory.total(), of_the_device * budget)))

    def _prefers_accumulation(self, size: int) -> bool:
        """Whether accumulating beats recomputing's second forward pass, or parts of a batch too large to hold."""
        if not self._can_be_held(_OF_THE_HOST, _OF_THE_DEVICE):
            return True
        if not self._workload.promises_accumulation or not self._workload.regroups_exactly(self._recipe, size):
            return False
        parts = self._agreed(Ways(self._runner, self._options, max(2, size), self._refusal).look(max(2, size)))
        return bool(parts.refusal) and (bool(self._refusal) or self._regrouping(size).is_promised)

    def _accumulated(self, size: int) -> Fitted | None:
        evidence = self._regrouping(size)
        if reason := evidence.refusal or (evidence.drawback if size < evidence.least_rows else None):
            self._problem = (
                self._problem or f"Accumulation would make another update, since {reason}. {ACCEPTING_PARTS}"
            )
            return None
        notes = [_on_batch_norm(size)] if evidence.least_rows > 1 else []
        if size <= self._size:
            return self._as_found(size, Execution(recipe=self._recipe, evidence=evidence), *notes)
        fitted = self._in_a_way(size) or self._refuse()
        return dataclasses.replace(
            fitted, execution=dataclasses.replace(fitted.execution, recipe=self._recipe, evidence=evidence)
        )

    def _usable(self) -> float:
        """The rows that are thought to fit in one pass, with their margin."""
        found, runner = self._found, self._runner
        if found and found.limited_by == "memory":
            return max(found.size, found.limit * (1 - self._options.margin))
        passed = [trial.batch_size for trial in runner.training if trial.fits]
        forecast = Forecast(runner.training, max(passed)) if passed else None
        return forecast.limit * (1 - self._options.margin) if forecast else 0

    def _part_rows(self, rows: int) -> int:
        """A divisor of the batch, unless that would waste more than half of the room."""
        if not self._found:
            return 0
        space = self._space
        usable = min(rows - 1, int(self._usable())) if self._found.limited_by == "memory" else self._size
        even = max(
            size for size in divisors(rows) if size <= max(1, usable) and (size == 1 or space.at_most(size) == size)
        )
        is_free = space.multiple_of == 1 and not space.powers_only
        return min(usable, space.maximum) if is_free and 2 * even < usable else even

    def _in_a_way(self, rows: int) -> Fitted | None:
        runner, workload, run = self._runner, self._workload, self._run
        had_room, per_update = workload.accumulates, self._space.divides or rows * run.accumulation
        workload.accumulates = per_update > rows  # parts keep their own gradients
        ways = Ways(runner, self._options, rows, self._refusal, self._remembered)
        is_short = self._found is None or self._found.limited_by == "memory"
        share = min(self._usable() / rows or (0.5 if run.data.fixed else 1 / rows), 0.9 if is_short else 1)
        ceiling = self._request.options.max_batch_size if self._space.divides else None
        on_this_rank = ways.first_that_fits(
            self._part_rows(rows) or int(not run.data.fixed and rows > 1), share, ceiling
        )
        gathered = self._gather((on_this_rank, ways.problem))
        way = min((way for way, _ in gathered if way), key=lambda way: (way.share, way.rows, way.weight), default=None)
        if (
            way is None
            or not all(way for way, _ in gathered)
            or not all(self._gather(way == on_this_rank or ways.fits(way)))
        ):
            self._problem = next((problem for way, problem in gathered if not way), self._problem)
            runner.set_aside += ways.trials
            workload.under_step, runner.way, workload.accumulates = None, None, had_room
            runner.roll_back()
            return None
        passes = ways.pass_of(way)
        ways.use(way)
        runner.set_trials_aside()
        *failed, answer = ways.trials
        if (
            not (failed or answer.is_remembered)
            and runner.set_aside
            and runner.set_aside[-1].confirms(answer.batch_size, 1)
        ):
            alone = runner.set_aside.pop()  # the same size, by itself and now as a part
            answer = dataclasses.replace(
                answer, seconds=alone.seconds + answer.seconds, steps=alone.steps + answer.steps
            )
        runner.set_aside += failed
        runner.training.append(dataclasses.replace(answer, batch_size=rows))
        found = self._found or Found(rows, "own_batches" if run.data.fixed else "memory", rows, rows)
        found = Found(
            rows,
            found.limited_by,
            rows,
            rows,
            (*found.notes, *_on_way(way, ways.evidence, rows, passes)),
            found.by_rank,
        )
        return Fitted(found, Execution(refusal=self._refusal, way=way), passes)

    def _refuse(self) -> Fitted:
        runner, rows = self._runner, self._recipe.batch_size
        if self._found or self._run.data.fixed:
            kept = f", and they cannot be resized: {self._run.data.fixed}" if self._run.data.fixed else ""
            whose = "Your own batches" if rows == self._run.batch_size else "Batches"
            report = report_after(runner, rows, has_recomputed=True)
            error = NothingFitsError(f"{whose} of {rows:,} do not fit{kept}. {self._problem}", report)
            error.__context__ = runner.step_error
            raise error from runner.error
        on_a_row = long_row.on_the_longest(runner, self._fits_by_single_rows)
        raise nothing_fits(runner, self._space, self._problem, on_a_row) from runner.error

    def _fits_by_single_rows(self) -> bool:
        rows, workload = self._recipe.batch_size, self._workload
        had_room, workload.accumulates = workload.accumulates, rows * self._run.accumulation > 1
        try:
            return bool(Ways(self._runner, self._options, rows, self._refusal).first_that_fits(1, 1 / 2, None))
        finally:
            workload.accumulates = had_room

    def _refuse_effective_batch(self) -> Fitted:
        raise InputError(
            f"An effective batch of {self._recipe.effective_batch_size:,} has to be made of your own batches: "
            f"{self._run.data.fixed}. {self._problem}"
        )


def _on_batch_norm(rows: int) -> str:
    return f"BatchNorm sees {rows:,} rows at a time, as it would on several GPUs"


def _on_way(way: Way, evidence: Evidence | None, rows: int, passes: tuple[int, int]) -> list[str]:
    notes, (part_rows, parts) = [], passes
    if parts > 1:
        notes.append(f"each batch of {rows:,} is run in {parts:,} parts, which make one update")
        notes += [_on_batch_norm(part_rows)] if evidence and evidence.least_rows > 1 else []
    elif way.recomputed and rows > 1 and evidence:
        notes.append(f"each batch stays whole, since {evidence.refusal or evidence.drawback}")
    if pieces := [module.rows for module in way.recomputed if module.rows]:
        notes.append(f"recomputing takes at most {counted(max(pieces), 'row')} at a time")
    return notes


def what_would_fit(runner: Runner, request: Request, rows: int) -> str:
    """Tells the user of `find_max_batch()`, which changes nothing, whether recomputing would fit."""
    ways = Ways(runner, request.search_options, rows, "the call keeps each batch whole")
    if way := ways.first_that_fits(0, 0.75, None):
        return (
            f"It does fit with {way.modules_in_words} recomputed. The callbacks, attach() and batchfit.Guard do that "
            "by themselves, and torch.utils.checkpoint does it by hand."
        )
    return "Recomputing activations was tried, and does not save enough."
