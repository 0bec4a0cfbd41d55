"""Takes a run from a search to a plan, and a plan into a running fit."""

from __future__ import annotations

import abc
import dataclasses
import math
import traceback
from collections.abc import Sequence
from typing import NoReturn

from batchfit import _dry_run
from batchfit._command import dry_run
from batchfit._core.errors import BatchFitWarning, InputError, NotRestoredError, warn
from batchfit._core.options import Options
from batchfit._core.progress import Progress
from batchfit._core.report import NothingFitsError
from batchfit._core.result import Result
from batchfit._core.text import in_one_line
from batchfit._core.units import counted
from batchfit._explain.explain import report_on
from batchfit._plan.history import History, Request
from batchfit._plan.pace import Pace
from batchfit._plan.plan import FoundRate, Plan
from batchfit._plan.run import Run
from batchfit._search.sizing import Limits, find_limits
from batchfit._trial.oom import drop_tracebacks, is_oom, poisons_the_device
from batchfit._trial.snapshot import NOT_PUT_BACK
from batchfit._trial.workload import Workload


class TrainerAdapter(abc.ABC):
    """One trainer's mechanisms. It gives facts and does as it is told. `apply` shows the order."""

    @abc.abstractmethod
    def recall(self) -> History:
        """What the trainer's checkpoint or model holds of earlier training."""

    def size_set_by_user(self, plan: Plan) -> int | None:
        """A batch size that the user has put in place of the plan's, between a search and the fit."""
        return None

    @abc.abstractmethod
    def resize(self, plan: Plan, val_batch_size: int | None) -> None:
        """Make the fit's data come at these sizes."""

    @abc.abstractmethod
    def rate_was_set_by_user(self, plan: Plan) -> bool:
        """Whether the rate was chosen after batchfit had given a size."""

    @abc.abstractmethod
    def scale_rate(self, plan: Plan) -> FoundRate:
        """Make the rate the user's own times the plan's factor, at each share of the run."""

    @abc.abstractmethod
    def pace(self, plan: Plan) -> Pace:
        """The updates of the run at the plan's sizes, beside those of the user's own."""

    @abc.abstractmethod
    def start(self, plan: Plan) -> float | None:
        """Begin the warm-up, and store the plan with every checkpoint. Returns the highest rate to come."""


@dataclasses.dataclass(frozen=True)
class Decision:
    request: Request
    run: Run
    limits: Limits
    plan: Plan

    def at_batch_size(self, size: int) -> Decision:
        sizes, val_size = self.run.sizes_at(size, self.plan.accumulation_steps), self.limits.val_batch_size
        validation = self.run.validation
        if val_size and validation and not (validation.fixed or validation.check(size * self.run.devices, True)):
            val_size = min(size, val_size)
        execution = dataclasses.replace(self.limits.execution, recipe=None, evidence=None)
        parts = math.ceil(size / min(size, self.limits.passes[0])) if self.limits.passes[1] > 1 else 1
        passes = math.ceil(size / parts), parts
        limits = dataclasses.replace(
            self.limits, sizes=sizes, passes=passes, val_batch_size=val_size, execution=execution
        )
        return Decision(self.request, self.run, limits, Plan.by_rule(sizes, self.plan.rule))

    @property
    def scaled_rate(self) -> float | None:
        """Going by the optimizer alone. A trainer also knows its schedules."""
        rate = self.run.optimizer.rate if self.run.optimizer and self.request.options.training else None
        return rate and rate * self.plan.lr_factor

    def _on_updates(self, pace: Pace | None) -> list[str]:
        """The user's own counters go by them."""
        run = self.run
        if not (run.batch_size and self.request.options.training):
            return []
        sizes = (run.sizes_at(run.batch_size, run.accumulation), self.plan)
        before, now = (pace.before, pace.now) if pace else (run.updates_per_epoch(one) or math.inf for one in sizes)
        unit = "update" if run.step.updates_each_batch else "step"
        if before == now or math.inf in (before, now):
            return []
        return [f"an epoch has {counted(now, unit)}, where your own has {before:,}"]

    def result(self, rate: float | None, pace: Pace | None = None, notes: Sequence[str] = ()) -> Result:
        plan, limits, options = self.plan, self.limits, self.request.options
        rows, parts = limits.passes
        return Result(
            batch_size=rows,
            global_batch_size=rows * self.run.devices,
            max_fit=limits.max_fit,
            limited_by=limits.limited_by,
            val_batch_size=limits.val_batch_size,
            accumulation_steps=plan.accumulation_steps * parts,
            effective_batch_size=plan.effective_batch_size,
            steps_per_epoch=int(pace.now) if pace and pace.now < math.inf else self.run.updates_per_epoch(plan),
            lr_factor=plan.lr_factor,
            learning_rate=rate,
            trials=limits.trials,
            val_trials=limits.val_trials,
            base_batch_size=plan.base_batch_size,
            lr_reason=plan.lr_reason,
            lr_rule_is_open=options.training and options.lr_scaling == "auto" and self.scaled_rate is None,
            max_lr_factor=options.max_lr_factor,
            device=limits.device,
            budget_bytes=limits.budget_bytes,
            throughput=limits.throughput,
            notes=(*limits.notes, *self._on_updates(pace), *notes),
            recomputed=tuple(module.label for module in limits.execution.way.recomputed),
        )


def decide(workload: Workload, options: Options, progress: Progress, history: History) -> Decision:
    """Changes nothing, so a refusal here leaves the run as it was."""
    request = Request.after(history, options, workload.run)
    limits = find_limits(workload, request, progress)
    plan = request.plan(limits.sizes, limits.limited_by, workload.run, limits.execution.recipe)
    decision = Decision(request, workload.run, limits, plan)
    if workload.has_executor and dry_run():
        _report_and_exit(decision, workload, progress)
    return decision


def _report_and_exit(decision: Decision, workload: Workload, progress: Progress) -> NoReturn:
    result, options = decision.result(decision.scaled_rate), decision.request.options
    is_recomputed = bool(result.recomputed)
    report = workload.with_what_it_needs(
        lambda: report_on(workload, result.batch_size, options, progress, is_recomputed)
    )
    progress.close()
    if workload.ranks.is_first:
        _dry_run.say(f"{result}\n\n{report}\n\nbatchfit: this was a dry run, so nothing was trained")
    workload.ranks.gather(None)  # a launcher may end the others once one rank has gone
    _dry_run.end(0)


def hyperparameters(result: Result) -> dict[str, float]:
    """The values that go to the trainer's loggers."""
    names = ("batch_size", "accumulation_steps", "effective_batch_size", "learning_rate")
    return {f"batchfit/{name}": value for name in names if (value := getattr(result, name)) is not None}


def may_go_on_after(error: BaseException, earlier: Plan | None) -> bool:
    """Whether the run that the user wrote is still there after a search has failed. It then warns.

    `earlier` is the plan of the training that this run continues.
    """
    if dry_run():
        _dry_run.say("".join(traceback.format_exception(error)), "stderr")
        _dry_run.end(1)
    is_refusal = isinstance(error, InputError | NothingFitsError | NotRestoredError | BatchFitWarning)
    is_left_changed = any(note.startswith(NOT_PUT_BACK) for note in getattr(error, "__notes__", ()))
    if is_refusal or is_left_changed or is_oom(error) or poisons_the_device(error) or (earlier and earlier.is_resized):
        return False
    warn(
        f"batchfit could not try this step before training ({type(error).__name__}: {in_one_line(error):.240}), "
        "so the run goes on as you wrote it."
    )
    drop_tracebacks(error)
    return True


def apply(decision: Decision, adapter: TrainerAdapter) -> tuple[Decision, Result]:
    """Returns the decision as it was applied."""
    if size := adapter.size_set_by_user(decision.plan):
        decision = decision.at_batch_size(size)
    plan, earlier = decision.plan, decision.request.history.plan
    adapter.resize(plan, decision.limits.val_batch_size)
    if adapter.rate_was_set_by_user(plan):
        plan = plan.with_rate_as_set()
    found_rate, pace = adapter.scale_rate(plan), adapter.pace(plan)
    plan = plan.warmed_up(decision.request.options, earlier, found_rate, pace.sure_steps(decision.run.length))
    notes = [*found_rate.notes, *pace.notes]
    if plan.warm_up.updates and not plan.continues(earlier):
        notes.append(f"the rate warms up over {counted(plan.warm_up.updates, 'update')}")
    applied = dataclasses.replace(decision, plan=plan)
    return applied, applied.result(adapter.start(plan), pace, notes)
