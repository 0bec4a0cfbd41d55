"""What a fit keeps of the training that came before it: a resume, a second fit and a smaller card are one case."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

from batchfit._core.errors import InputError
from batchfit._core.options import Options
from batchfit._core.result import LimitedBy
from batchfit._plan import quality
from batchfit._plan.plan import Plan
from batchfit._plan.rates import RateRule
from batchfit._plan.run import ASSIGNS_RATE, Run, Sizes
from batchfit._plan.space import training_space


@dataclass(frozen=True)
class History:
    """What a trainer can tell of earlier training."""

    #: What batchfit stored then, if it was there.
    plan: Plan | None = None
    #: This fit goes on with the same run, and is not a new one on a trained model.
    resumes: bool = False
    #: A checkpoint is about to bring back its own rate, so no option can change that or the effective batch.
    restores_rate: bool = False


@dataclass(frozen=True)
class Request:
    """What a search is to look for, and how its answer becomes a plan."""

    #: The user's options, with what history adds.
    options: Options
    history: History
    #: The earlier plan, if its effective batch stays. Its size is then checked, and not searched for again.
    kept: Plan | None = None

    @classmethod
    def after(cls, history: History, options: Options, run: Run) -> Request:
        if history.restores_rate:
            user_sizes = run.sizes_at(quality.user_size(options, run) or 1, run.accumulation)
            history = replace(
                history, plan=history.plan or Plan.by_rule(user_sizes, RateRule(user_sizes.effective_batch_size))
            )
        if (earlier := history.plan) is None:
            return cls(options, history)
        if not history.restores_rate:
            if options.effective_batch_size == "keep":
                options = replace(options, effective_batch_size=_recipe(earlier, history, run))
            options = replace(options, base_batch_size=options.base_batch_size or earlier.base_batch_size)
            if not _still_suits(earlier, history, options, run):
                return cls(options, history)
        if earlier.effective_batch_size % run.devices:
            raise InputError(
                f"This run has trained with {earlier.effective_batch_size:,} samples per update, which cannot be split "
                f"evenly over {run.devices} devices. Resume on a number of devices that divides it."
            )
        return cls(options, history, earlier)

    @property
    def search_options(self) -> Options:
        """A kept effective batch is reached by accumulation, if this device is smaller."""
        if (kept := self.kept) is None:
            return self.options
        largest = min(kept.batch_size, self.options.max_batch_size or kept.batch_size)
        sizes = replace(self.options, min_batch_size=1, max_batch_size=largest, multiple_of=1)
        return replace(sizes, effective_batch_size=kept.effective_batch_size, mode="auto", objective="memory")

    def expects_accumulation(self, run: Run) -> bool:
        if self.kept:
            return self.kept.effective_batch_size > self.kept.batch_size * run.devices
        return run.accumulation > 1 or isinstance(self.options.effective_batch_size, int)

    def base_for(self, sizes: Sizes, run: Run) -> int | None:
        """The effective batch that the user's rate is for."""
        wanted = self.options.effective_batch_size
        is_kept = wanted == "keep" or (run.data.fixed and wanted is None)
        return self.options.base_batch_size or (sizes.effective_batch_size if is_kept else run.effective_batch_size)

    def plan(self, sizes: Sizes, limited_by: LimitedBy, run: Run, recipe: Sizes | None = None) -> Plan:
        """`recipe` has the batches that the loss sees, where the trainer draws others."""
        options, kept = self.options, self.kept
        rule = RateRule(self.base_for(sizes, run), options.lr_scaling, run.optimizer, options.max_lr_factor)
        batches = (recipe or sizes).accumulation_steps
        rule = replace(rule, gradient=run.step.gradient, accumulation_ratio=batches / run.accumulation)
        rule = replace(rule, is_assigned=run.step.obstacle == ASSIGNS_RATE.obstacle)
        plan = Plan.by_rule(sizes, rule, kept.limited_by_memory if kept else limited_by == "memory")
        users = (self.history.plan and self.history.plan.users_accumulation) or run.accumulation
        plan = replace(plan, users_accumulation=None if users == sizes.accumulation_steps else users)
        if not options.training:
            return replace(plan, lr_factor=1.0, lr_reason="")
        if kept and self.history.restores_rate:
            base = kept.base_batch_size or kept.effective_batch_size
            reason = "as in the checkpoint that this run resumes from"
            return replace(plan, base_batch_size=base, lr_factor=kept.lr_factor, lr_reason=reason)
        return plan


def _recipe(earlier: Plan, history: History, run: Run) -> int | Literal["keep"]:
    """The effective batch to keep, now that the optimizer's accumulation may be ours and not the user's."""
    if history.resumes:
        return earlier.effective_batch_size
    written_size, base = run.data.batch_size or 1, earlier.base_batch_size or earlier.effective_batch_size
    wanted = base if base % written_size == 0 else written_size
    return "keep" if wanted == written_size * run.accumulation else wanted


def _still_suits(earlier: Plan, history: History, options: Options, run: Run) -> bool:
    """A new fit may have other data or options. It keeps the effective batch unless they call for another."""
    effective = earlier.effective_batch_size
    if options.effective_batch_size == "keep":
        return run.effective_batch_size == effective
    if options.effective_batch_size:
        return options.effective_batch_size == effective
    for accumulation in (run.accumulation, earlier.users_accumulation or run.accumulation):
        most = training_space(options, replace(run, accumulation=accumulation)).maximum * run.devices * accumulation
        if most == effective or (most > effective and earlier.limited_by_memory):
            return True
    return history.resumes
