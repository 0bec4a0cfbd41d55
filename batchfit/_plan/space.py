"""The sizes that an answer may take."""

import dataclasses
import math
from dataclasses import dataclass
from functools import cached_property

from batchfit._core.errors import InputError
from batchfit._core.options import Options
from batchfit._core.result import LimitedBy
from batchfit._data.batches import LARGEST_BATCH
from batchfit._plan import quality
from batchfit._plan.run import Run, Sizes


def divisors(number: int) -> list[int]:
    small = [divisor for divisor in range(1, math.isqrt(number) + 1) if number % divisor == 0]
    return sorted({*small, *(number // divisor for divisor in small)})


@dataclass(frozen=True)
class Space:
    minimum: int = 1
    maximum: int = LARGEST_BATCH
    #: What set the maximum; None when nothing did.
    capped_by: LimitedBy | None = None
    multiple_of: int = 1
    powers_only: bool = False
    #: Samples per update on one device, which the answer must divide.
    divides: int | None = None
    #: The user's size, where it is to stand if it runs, with or without a margin.
    user_size: int | None = None
    #: Sizes above this one are multiples of the growth step.
    rounded_above: int = LARGEST_BATCH

    @cached_property
    def _listed(self) -> list[int] | None:
        if not (self.divides or self.powers_only):
            return None
        sizes = divisors(self.divides) if self.divides else [2**power for power in range(31)]
        return [
            size for size in sizes if size % self.multiple_of == 0 and (size.bit_count() == 1 or not self.powers_only)
        ]

    def at_most(self, bound: float) -> int | None:
        bound = min(math.floor(bound + 1e-9), self.maximum)
        if bound > self.rounded_above:
            bound = max(self.rounded_above, bound - bound % math.lcm(quality.GROWTH_STEP, self.multiple_of))
        if self._listed is None:
            size = bound - bound % self.multiple_of
        else:
            size = max((size for size in self._listed if size <= bound), default=0)
        return size if size >= self.minimum else None

    def at_least(self, bound: int) -> int | None:
        bound = max(bound, self.minimum)
        if self._listed is None:
            size = bound + -bound % self.multiple_of
        else:
            size = min((size for size in self._listed if size >= bound), default=LARGEST_BATCH + 1)
        return size if size <= self.maximum else None

    def sizes_at(self, size: int, run: Run) -> Sizes:
        return run.sizes_at(size, self.divides // size if self.divides else run.accumulation)


def training_space(options: Options, run: Run) -> Space:
    """The answers that the options and the user's run allow. Refuses if there are none."""
    per_update = _per_device_update(options, run)
    if run.data.fixed and run.batch_size:
        return _user_size_alone(run.batch_size, per_update, run)
    user_size = quality.user_size(options, run) if options.keeps_user_size else None
    shape = Space(options.min_batch_size, LARGEST_BATCH, None, options.multiple_of, options.mode == "power", per_update)
    caps: dict[LimitedBy, int | None] = {
        "effective_batch_size": per_update,
        "max_batch_size": options.max_batch_size,
        "dataset": run.rows and max(user_size or 1, run.rows // run.devices),
    }
    rows = run.counted_rows if options.min_steps_per_epoch > 1 else run.rows
    if options.guards_quality:
        if not (user_size or run.counted_rows):
            raise InputError(
                'objective="quality" needs to know the run. Pass data= with a length, or base_batch_size=.'
            )
        smallest = shape.at_least(1) or 1
        shape = dataclasses.replace(shape, rounded_above=max(smallest, user_size or quality.GROWTH_STEP))
        caps["quality"] = max(quality.bearable(options, run).size, smallest)
    elif rows and not per_update:
        enough_steps = rows // (options.min_steps_per_epoch * run.devices * run.accumulation)
        caps["min_steps_per_epoch"] = max(enough_steps, run.batch_size or 1, shape.at_least(1) or 1)
    known = {name: cap for name, cap in caps.items() if cap}
    capped_by = min(known, key=known.__getitem__, default=None)
    maximum = known[capped_by] if capped_by else LARGEST_BATCH
    space = dataclasses.replace(shape, maximum=maximum, capped_by=capped_by, user_size=user_size)
    if space.at_least(1) is None:
        rules = [f"is at least {space.minimum:,} (min_batch_size)"]
        if capped_by:
            rules.append(f"is at most {maximum:,} ({capped_by})")
        if space.multiple_of > 1:
            rules.append(f"is a multiple of {space.multiple_of} (multiple_of)")
        if space.powers_only:
            rules.append('is a power of two (mode="power")')
        if per_update:
            rules.append(f"divides {per_update:,} (effective_batch_size)")
        raise InputError(f"No batch size {' and '.join(rules)}. Relax one of these.")
    return space


def _user_size_alone(user_size: int, per_update: int | None, run: Run) -> Space:
    if per_update and per_update % user_size:
        raise InputError(
            f"An effective batch of {per_update * run.devices:,} cannot be made of batches of {user_size:,}, "
            f"which the data must keep: {run.data.fixed}. Use a multiple of {user_size * run.devices:,}."
        )
    return Space(user_size, user_size, "own_batches", divides=per_update, user_size=user_size)


def _per_device_update(options: Options, run: Run) -> int | None:
    wanted = options.effective_batch_size
    if wanted is None:
        return None
    if wanted == "keep":
        if (user_size := quality.user_size(options, run)) is None:
            raise InputError(
                'effective_batch_size="keep" needs your own batch size. Pass a loader as data=, or base_batch_size=.'
            )
        return user_size * run.accumulation
    if spare := wanted % run.devices:
        near = " or ".join(str(size) for size in (wanted - spare, wanted - spare + run.devices) if size)
        raise InputError(
            f"effective_batch_size={wanted} cannot be split evenly over {run.devices} devices. Use {near}."
        )
    return wanted // run.devices
