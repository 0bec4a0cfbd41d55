"""How the learning rate follows the batch size."""

from __future__ import annotations

import math
import numbers
from dataclasses import dataclass

from batchfit._core.errors import InputError, warn
from batchfit._core.options import Options, Scaling
from batchfit._trial.workload import OptimizerFacts

#: These normalise their step, so its noise and not its length follows the batch. docs/training-quality.md has sources.
_SQUARE_ROOT = {
    *("adam", "adamw", "adamax", "nadam", "radam", "sparseadam", "rmsprop"),
    *("lamb", "lars", "lion", "adafactor", "muon"),
}
_WARM_UP_SHARE = 0.05
#: For a run of unknown length.
_FALLBACK_WARM_UP_STEPS = 100


@dataclass(frozen=True)
class RateChange:
    factor: float
    reason: str


def rule_for(optimizer: OptimizerFacts) -> str | None:
    if optimizer.sets_own_rate:
        return None
    for name in optimizer.lineage:
        name = name.lower().removeprefix("paged").removeprefix("fused").removesuffix("8bit").removesuffix("32bit")
        if name == "sgd":
            return "linear"
        if name in _SQUARE_ROOT:
            return "sqrt"
    return None


def why_rate_cannot_follow(scaling: Scaling, optimizer: OptimizerFacts | None) -> str | None:
    if scaling is None:
        return "lr_scaling=None"
    if scaling != "auto" or optimizer is None:
        return None
    for each in (optimizer, *optimizer.others):
        if rule_for(each) is None:
            return f'no rule is known for {each.lineage[0]}; pass lr_scaling="linear" or "sqrt"'
        if rule_for(each) != rule_for(optimizer):
            return f"{optimizer.lineage[0]} and {each.lineage[0]} have different rules, and would get one factor"
    return None


def rate_change(
    base: int | None,
    effective: int,
    scaling: Scaling,
    optimizer: OptimizerFacts | None,
    ceiling: float | None,
) -> RateChange:
    if scaling is None:
        return RateChange(1.0, "lr_scaling=None")
    if base is None:
        return RateChange(1.0, "the batch size that it was tuned for is not known; pass base_batch_size=")
    if base == effective:
        return RateChange(1.0, f"the effective batch is still {base:,}")
    ratio, whose = effective / base, ""
    if callable(scaling):
        factor, rule = scaling(ratio), "your rule"
        if not (isinstance(factor, numbers.Real) and 0 < float(factor) < math.inf):
            raise InputError(f"lr_scaling({ratio:.3g}) returned {factor!r}. It must return a positive number.")
    else:
        name: str | None = scaling
        if scaling == "auto":
            if optimizer is None:
                return RateChange(1.0, "no optimizer was given to choose a rule for")
            name, whose = rule_for(optimizer), f" for {optimizer.lineage[0]}"
            if name is None:
                return RateChange(1.0, f'no rule is known{whose}; pass lr_scaling="linear" or "sqrt"')
        factor, rule = (ratio, "linear rule") if name == "linear" else (math.sqrt(ratio), "square-root rule")
    reason = f"{rule}{whose}, effective batch {base:,} -> {effective:,}"
    if ceiling is not None and factor > ceiling:
        return RateChange(float(ceiling), f"{reason}; max_lr_factor holds it down from x{factor:.3g}")
    return RateChange(float(factor), reason)


@dataclass(frozen=True)
class WarmUp:
    """A straight ramp from the old rate to the new one, counted in updates."""

    steps: int = 0
    factor: float = 1.0

    @classmethod
    def plan(cls, options: Options, factor: float, run_steps: float, has_own: bool) -> WarmUp:
        if options.warmup_steps != "auto":
            return cls(options.warmup_steps if factor != 1 else 0, factor)
        if factor <= 1 or has_own:
            return cls(0, factor)
        if not 0 < run_steps < math.inf:
            return cls(_FALLBACK_WARM_UP_STEPS, factor)
        return cls(math.ceil(_WARM_UP_SHARE * run_steps), factor)

    @property
    def notes(self) -> list[str]:
        return [f"the rate warms up over {self.steps:,} update{'s' * (self.steps > 1)}"] if self.steps else []

    def share(self, step: int) -> float:
        """The share of the scaled rate that update number `step`, from 0, gets."""
        return 1.0 if step >= self.steps else 1 / self.factor + (1 - 1 / self.factor) * step / self.steps


def warn_rate_differs(live: float, promised: float, factor: float) -> None:
    warn(
        f"The learning rate is {live:.3g} where batchfit's summary stands for {promised:.3g}. If your code only "
        "multiplies the rate that it finds, all is well. If it sets a rate of its own, that undoes batchfit's factor "
        f'of {factor:.3g}: multiply that rate by `result.lr_factor`, or use effective_batch_size="keep".'
    )
