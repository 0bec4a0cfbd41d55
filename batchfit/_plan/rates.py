"""How the learning rate follows the batch size."""

import math
import numbers
from dataclasses import dataclass

from batchfit._core.errors import InputError, NotAsPlannedError, warn
from batchfit._core.options import Scaling
from batchfit._plan.run import Gradient, OptimizerFacts

#: These normalise their step, so its noise and not its length follows the batch. docs/training-quality.md has sources.
_SQUARE_ROOT = {
    *("adam", "adamw", "adamax", "nadam", "radam", "sparseadam", "rmsprop"),
    *("lamb", "lars", "lion", "adafactor", "muon"),
}
#: To stop a run costs nothing in so many of its first updates.
_FIRST_UPDATES = 3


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


@dataclass(frozen=True)
class RateRule:
    #: The effective batch that the user's rate was tuned for.
    base: int | None = None
    scaling: Scaling = "auto"
    optimizer: OptimizerFacts | None = None
    ceiling: float | None = None
    gradient: Gradient = Gradient.MEAN
    #: The batches in an update, over those in the user's own. A trainer divides even a summed loss by their number.
    accumulation_ratio: float = 1.0
    #: The user's code is known to assign the rate.
    is_assigned: bool = False

    @property
    def obstacle(self) -> str | None:
        """Why the rate cannot follow a larger batch, if it cannot."""
        if self.scaling is None:
            return "lr_scaling=None"
        if self.scaling != "auto" or (first := self.optimizer) is None:
            return None
        for optimizer in (first, *first.others):
            if rule_for(optimizer) is None:
                return f'no rule is known for {optimizer.lineage[0]}; pass lr_scaling="linear" or "sqrt"'
            if rule_for(optimizer) != rule_for(first):
                return f"{first.lineage[0]} and {optimizer.lineage[0]} have different rules, and would get one factor"
        return None

    def change(self, effective: int) -> tuple[float, str]:
        """The rate's factor at an effective batch, and the reason for it."""
        if self.scaling is None:
            return 1.0, "lr_scaling=None"
        if self.base is None:
            return 1.0, "the batch size that it was tuned for is not known; pass base_batch_size="
        if self.base == effective:
            return 1.0, f"the effective batch is still {effective:,}"
        ratio, whose = effective / self.base, ""
        if callable(self.scaling):
            factor, rule = self.scaling(ratio), "your rule"
            if not (isinstance(factor, numbers.Real) and 0 < float(factor) < math.inf):
                raise InputError(f"lr_scaling({ratio:.3g}) returned {factor!r}. It must return a positive number.")
        else:
            name: str | None = self.scaling
            if name == "auto":
                if self.optimizer is None:
                    return 1.0, "no optimizer was given to choose a rule for"
                name, whose = rule_for(self.optimizer), f" for {self.optimizer.lineage[0]}"
                if name is None:
                    return 1.0, f'no rule is known{whose}; pass lr_scaling="linear" or "sqrt"'
            factor, rule = (ratio, "linear rule") if name == "linear" else (math.sqrt(ratio), "square-root rule")
            if divisor := self._growth_of_the_step(ratio):
                factor, whose = factor / divisor, f"{whose}, less what the gradient already grows by"
        reason = f"{rule}{whose}, effective batch {self.base:,} -> {effective:,}"
        if self.ceiling is not None and factor > self.ceiling:
            return float(self.ceiling), f"{reason}; max_lr_factor holds it down from x{factor:.3g}"
        return float(factor), reason

    def _growth_of_the_step(self, ratio: float) -> float | None:
        """Under SGD, the step of a summed loss follows the batch by itself. The other optimizers normalise theirs."""
        rows_ratio = ratio / self.accumulation_ratio
        if self.gradient is Gradient.MEAN or not self.optimizer or rule_for(self.optimizer) != "linear":
            return None
        # Where only some terms are summed, the lower of the two rates is the safe one.
        return rows_ratio if self.gradient is Gradient.SUM or rows_ratio > 1 else None

    def factor(self, effective: int) -> float:
        return self.change(effective)[0]


def report_other_rate(live: float, promised: float, factor: float, updates_done: float, is_assigned: bool) -> None:
    """Code that cuts the rate which it finds is right at any factor, so a lower rate alone never stops a run."""
    is_undone = is_assigned or live > promised or math.isclose(live * factor, promised, rel_tol=1e-3)
    if is_undone and factor != 1 and updates_done < _FIRST_UPDATES:
        raise NotAsPlannedError(
            f"The learning rate is {live:.3g} where batchfit's summary stands for {promised:.3g}. Other code has set "
            f"it after the search, which undoes batchfit's factor of {factor:.3g}. Multiply it by `result.lr_factor`."
        )
    warn(
        f"The learning rate is {live:.3g} where batchfit's summary stands for {promised:.3g}. If your code only "
        "multiplies the rate that it finds, all is well. If it sets a rate of its own, that undoes batchfit's factor "
        f'of {factor:.3g}: multiply that rate by `result.lr_factor`, or use effective_batch_size="keep".'
    )
