"""The sizes, the rate's factor and the warm-up that a run trains with. Nothing here runs or changes anything."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

from batchfit._core.options import Options
from batchfit._plan.rates import RateRule
from batchfit._plan.run import Sizes

_WARM_UP_SHARE = 0.05
#: The warm-up of a run of unknown length.
_FALLBACK_WARM_UP_UPDATES = 100


@dataclass(frozen=True)
class WarmUp:
    """A straight ramp from the old rate to the new one, counted in updates."""

    updates: int = 0
    #: The new rate over the old.
    factor: float = 1.0
    #: A fraction where the fit began part-way through an accumulation.
    first_update: float = 0

    def share(self, updates_in: float) -> float:
        """The share of the new rate that the run has so many updates after the first."""
        if (updates_in := max(0, updates_in)) >= self.updates:
            return 1.0
        return 1 / self.factor + (1 - 1 / self.factor) * updates_in / self.updates


@dataclass(frozen=True)
class FoundRate:
    """What a trainer saw of the user's rate, as it scaled it."""

    #: The first and the highest of the coming rates, without any warm-up of ours.
    first: float
    peak: float
    #: The factor that an earlier fit had left in it.
    held_factor: float = 1.0
    updates_done: float = 0
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Plan(Sizes):
    """Trainers store it with their checkpoints, but for the rule and the reason."""

    base_batch_size: int | None = None
    #: Over the rate that the user wrote, however many fits it has been through.
    lr_factor: float = 1.0
    warm_up: WarmUp = field(default_factory=WarmUp)
    limited_by_memory: bool = False
    #: What the user wrote, where `accumulation_steps` is not that.
    users_accumulation: int | None = None
    rule: RateRule = field(default=RateRule(), compare=False)
    lr_reason: str = field(default="", compare=False)

    @classmethod
    def by_rule(cls, sizes: Sizes, rule: RateRule, limited_by_memory: bool = False) -> Plan:
        factor, reason = rule.change(sizes.effective_batch_size)
        counts = (sizes.batch_size, sizes.effective_batch_size, sizes.accumulation_steps)
        return cls(*counts, rule.base, factor, WarmUp(), limited_by_memory, rule=rule, lr_reason=reason)

    def with_rate_as_set(self) -> Plan:
        """The plan for a learning rate that the user has chosen since the search, knowing the size."""
        reason = "you set it after a search, so it is taken as meant for this batch"
        return replace(self, lr_factor=1.0, base_batch_size=self.effective_batch_size, lr_reason=reason)

    @property
    def is_resized(self) -> bool:
        """Whether the run has another effective batch, or another rate, than the user wrote."""
        return self.lr_factor != 1 or self.base_batch_size not in (None, self.effective_batch_size)

    def continues(self, earlier: Plan | None) -> bool:
        return earlier is not None and earlier.effective_batch_size == self.effective_batch_size

    def warmed_up(self, options: Options, earlier: Plan | None, rate: FoundRate, sure_updates: float) -> Plan:
        """`sure_updates` are those that the run makes even if it is stopped early."""
        plan, growth = self, self.lr_factor / rate.held_factor
        if growth == 1 and self.lr_factor != 1:
            plan = replace(plan, lr_reason="by an earlier fit; this one leaves the rate as it finds it")
        if earlier and self.continues(earlier):
            return replace(plan, warm_up=replace(earlier.warm_up, factor=self.lr_factor))
        has_user_warm_up = rate.first < 0.99 * rate.peak
        if options.warmup_steps != "auto":
            updates = options.warmup_steps if growth != 1 else 0
        elif growth <= 1 or has_user_warm_up:
            updates = 0
        elif 0 < sure_updates < math.inf:
            updates = math.ceil(_WARM_UP_SHARE * sure_updates)
        else:
            updates = _FALLBACK_WARM_UP_UPDATES
        return replace(plan, warm_up=WarmUp(updates, growth, rate.updates_done))
