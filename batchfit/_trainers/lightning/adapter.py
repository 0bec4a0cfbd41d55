"""A running `Trainer.fit`: its loaders, its schedulers, and the plan in its checkpoint.

The schedulers are first built for the user's own size, and run ahead to see their curve. If those built for the new
size give the same curve, they are used, and the run is the one that the user would have typed. If not, the fit gets
the user's own, on their own clock.
"""

import contextlib
import math
from collections.abc import Callable
from typing import Any

from batchfit._backends.torch import optimizers
from batchfit._core.options import Options
from batchfit._core.progress import Progress
from batchfit._core.result import Result
from batchfit._plan.history import History
from batchfit._plan.pace import Pace
from batchfit._plan.plan import FoundRate, Plan
from batchfit._trainers import driver
from batchfit._trainers.lightning import checkpoints, internals, length
from batchfit._trainers.lightning.base import Trainer
from batchfit._trainers.lightning.data import Loaders
from batchfit._trainers.lightning.live_rate import LiveRate
from batchfit._trainers.lightning.workload import LightningWorkload


class LightningAdapter(driver.TrainerAdapter):
    #: Set for the Tuner: between its search and the fit, the user may choose a size or a rate.
    searched_earlier = False
    #: The batches that the fit takes for each that its checkpoint has counted.
    batches_for_one = 1.0

    def __init__(self, trainer: Trainer, workload: LightningWorkload, options: Options, checkpoint: Any = None) -> None:
        """`checkpoint` is the one that the fit resumes from."""
        self._trainer, self._workload, self._options, self._checkpoint = trainer, workload, options, checkpoint
        self._train, self._schedules, self._resumes = workload.train, workload.schedules, bool(checkpoint)
        self._stored, self._stored_schedule_sizes = checkpoints.read(checkpoint or {}, workload.run.devices)
        self._user_sizes = self._stored_schedule_sizes or workload.user_sizes
        self._rate_follows_size, self.rows_per_rank = False, workload.rows_per_rank
        self.attribute_name = workload.attribute.name

    def recall(self) -> History:
        return History(self._stored, resumes=self._resumes, restores_rate=self._resumes)

    def search(self, progress: Progress) -> None:
        self.decision = driver.decide(self._workload, self._options, progress, self.recall())
        if self._workload.trains:
            self._at_search = self._rehearsal = self._schedules.rehearse(self._trainer, self._user_sizes)

    def foreseen(self) -> Result:
        """What a fit will get, unless the user changes something first."""
        plan, rate = self.decision.plan, self.decision.scaled_rate
        if not self._workload.trains:
            return self.decision.result(None)
        if rate is not None and (curve := self._at_search.curve):
            rate = curve.scaled_peak(plan.lr_factor, rate)
        return self.decision.result(rate, self.pace(plan))

    def apply(self, make_optimizers: Callable[[], None], until_teardown: contextlib.ExitStack) -> Result:
        self._make_optimizers, self._until_teardown = make_optimizers, until_teardown
        self.applied, result = driver.apply(self.decision, self)
        return result

    def set_attributes(self, size: int, val_size: int | None) -> None:
        if value := self._train.attribute_value(size):
            self._workload.attribute.set(value)
        if (val := self._val_with_own_attribute) and val_size and (value := val.attribute_value(val_size)):
            val.attribute.set(value)

    @property
    def _val_with_own_attribute(self) -> Loaders | None:
        val = self._workload.val
        return val if val and val.follows_attribute and val.attribute.name != self._workload.attribute.name else None

    def attributes_for_evaluation(self, decision: driver.Decision) -> list[str]:
        """The attributes raised for the fit alone, which `validate` and `test` get at the user's own value."""
        names = [val.attribute.name] if (val := self._val_with_own_attribute) else []
        # After Lightning's own Tuner every loop has the new size.
        if not self.searched_earlier or decision.limits.val_batch_size not in (None, decision.plan.batch_size):
            names.append(self._workload.attribute.name)
        return names

    def attribute_in_validation(self) -> tuple[str, int] | None:
        """The attribute and its value for validation, where that shares training's attribute at another size."""
        val, size = self._workload.val, self.applied.limits.val_batch_size
        if not (val and size and self._workload.run.one_size_for_both and size != self.applied.plan.batch_size):
            return None
        return val.attribute.name, val.attribute_value(size) or size

    def loaders(self) -> list[tuple[internals.DataSource, Any]]:
        """Each loop's source of data, and the loaders that it would get."""
        plan, limits = self.decision.plan, self.decision.limits
        sized = ((self._train, plan.batch_size), (self._workload.val, limits.val_batch_size))
        return [(loaders.source, loaders.loaded_at(self._trainer, size)) for loaders, size in sized if loaders and size]

    def size_set_by_user(self, plan: Plan) -> int | None:
        value, written = self._workload.attribute.value, self._train.attribute_value(plan.batch_size)
        if self.searched_earlier and value and written and value != written:
            return max(1, plan.batch_size * value // written)
        return None

    def resize(self, plan: Plan, val_batch_size: int | None) -> None:
        trainer, val = self._trainer, self._workload.val
        if self.searched_earlier and (separate := self._val_with_own_attribute) and val_batch_size:
            value, written = separate.attribute.value or 1, separate.attribute_value(val_batch_size) or 1
            val_batch_size = max(1, val_batch_size * value // written)  # the user may have set it since
        self.set_attributes(plan.batch_size, val_batch_size)
        trainer.accumulate_grad_batches = plan.accumulation_steps
        self._resize_training(plan.batch_size)
        if val and val_batch_size and internals.DataSource(trainer, "validate").exists:
            self._until_teardown.callback(val.resize(trainer, val_batch_size).undo)
            if val.row_limit and val_batch_size != val.user_size:
                self._until_teardown.callback(setattr, trainer, "limit_val_batches", trainer.limit_val_batches)
                trainer.limit_val_batches = math.ceil(val.row_limit / val_batch_size)
        if isinstance(trainer.val_check_interval, int) and trainer.check_val_every_n_epoch is not None:
            batches = length.batches_per_epoch(trainer, self._train, plan.batch_size)
            trainer.val_check_interval = int(min(trainer.val_check_interval, batches))
        self.batches_for_one = plan.accumulation_steps / (self._stored or self._workload.user_sizes).accumulation_steps
        if self._checkpoint:
            internals.recount_batches(self._checkpoint, self.batches_for_one)
        self._checkpoint = None

    def _resize_training(self, size: int) -> None:
        trainer, loaders = self._trainer, self._train
        self._until_teardown.callback(loaders.resize(trainer, size).undo)
        for name in ("limit_train_batches", "val_check_interval"):
            # The user's own recipe counts its own batches.
            if self._options.effective_batch_size == "keep" and isinstance(count := getattr(trainer, name), int):
                setattr(trainer, name, math.ceil(count * loaders.user_size / size))
                self._until_teardown.callback(setattr, trainer, name, count)
        # Lightning refuses a share that comes to less than one batch.
        if isinstance(share := trainer.limit_train_batches, float) and 0 < share * min(loaders.batches(size)) < 1:
            trainer.limit_train_batches = 1

    def rate_was_set_by_user(self, plan: Plan) -> bool:
        if not self.searched_earlier:
            return False
        self._rehearsal = rehearsal = self._schedules.rehearse(self._trainer, self._user_sizes)
        self._rate_follows_size = not rehearsal.declares(self._schedules.declared_at(self._trainer, plan))
        return self._rate_follows_size or not rehearsal.declares(self._at_search.declared_rates)

    def scale_rate(self, plan: Plan) -> FoundRate:
        trainer = self._trainer
        self._curve = curve = None if self._rate_follows_size else self._rehearsal.curve
        self._on_user_clock = self._stored_schedule_sizes is not None
        if not self._on_user_clock:
            before_building = self._schedules.saved(trainer)
            with before_building.exits:
                self._make_optimizers()
                if not self._follows_by_itself(plan):
                    self._on_user_clock = True
                    before_building.restore()
        if self._on_user_clock:
            with self._schedules.as_written(trainer, self._user_sizes):
                self._make_optimizers()
        optimizer, schedulers = trainer.optimizers[0], [config.scheduler for config in trainer.lr_scheduler_configs]
        first = float(optimizer.param_groups[0].get("lr") or 0)
        self._declared = optimizers.facts(optimizer, schedulers).rate
        if self._on_user_clock:
            self._schedules.steer(trainer, plan.lr_factor, self.pace(plan), self._user_sizes)
        else:
            self._schedules.scale(trainer, plan.lr_factor)
        return FoundRate(curve.at(0)[0], curve.peak) if curve else FoundRate(first, self._declared or 0)

    def _follows_by_itself(self, plan: Plan) -> bool:
        """Whether the schedulers that were just built, for the new size, give the user's curve once scaled."""
        user_sizes, pace, factor, curve = self._user_sizes, self.pace(plan), plan.lr_factor, self._curve
        has_user_sizes = (plan.batch_size, plan.accumulation_steps) == (
            user_sizes.batch_size,
            user_sizes.accumulation_steps,
        )
        if self._resumes or self._rate_follows_size or (factor == 1 and has_user_sizes):
            return True
        scaled = curve and self._schedules.curve(self._trainer, pace, factor)
        return bool(curve and scaled and curve.is_followed_by(scaled, pace.steps, 1 / pace.stretch, factor))

    def pace(self, plan: Plan) -> Pace:
        return length.pace_of(self._trainer, self._train, self._user_sizes, plan)

    def start(self, plan: Plan) -> float | None:
        trainer, pace, curve, factor = self._trainer, self.pace(plan), self._curve, plan.lr_factor
        self.record = checkpoints.record_of(plan, self._user_sizes if self._on_user_clock else None)
        # A run that goes on is at a place of its own on the curve, and one that we left alone is the user's business.
        goes_on, is_timed = self._resumes or trainer.global_step, self._rehearsal.is_timed
        checker = None
        if curve and is_timed and not goes_on and (factor, pace.stretch) != (1, 1):
            checker = self._schedules.checker(trainer, curve, 1 / pace.stretch, factor)
        self.live_rate = LiveRate(trainer, plan, checker)
        self._until_teardown.callback(self.live_rate.close)
        declared = self._declared and self._declared * factor
        if curve is None or declared is None:
            return declared
        return curve.warmed_up_peak(plan, pace, declared) if is_timed else curve.scaled_peak(factor, declared)
