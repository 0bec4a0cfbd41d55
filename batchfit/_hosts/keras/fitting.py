"""Searches inside a running `fit`, and makes it train at the answer."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import math
from typing import Any, Literal

import keras
import numpy as np

from batchfit._backends.keras import feeds, internals, length, rates, steps
from batchfit._backends.keras.feeds import Feed
from batchfit._backends.keras.internals import Fit
from batchfit._backends.keras.workload import KerasWorkload
from batchfit._core.errors import InputError, warn
from batchfit._core.options import Options
from batchfit._core.progress import Progress
from batchfit._hosts.keras import live_rate
from batchfit._hosts.keras.live_rate import LiveRate
from batchfit._hosts.keras.record import Backup, FitRecord
from batchfit._plan.pace import Pace
from batchfit._plan.rates import WarmUp, rate_change
from batchfit._plan.record import Record
from batchfit._plan.space import training_space
from batchfit._search.sizing import find_sizes
from batchfit._trial.workload import Run

#: How far ahead the rate is looked at where an epoch's length is not known.
_BATCHES_IF_UNKNOWN = 10_000
#: Below this, a schedule that is sized for the new batch cannot be told from one that is sized for the old.
_MUCH_FASTER = 1.3


class Resizing:
    """Everything that can refuse happens in the constructor, before anything has changed."""

    def __init__(self, fit: Fit, options: Options, sample: Any, progress: Progress) -> None:
        self._fit, self._model, self._given = fit, fit.model, fit.arguments
        self._optimizers = internals.optimizers_of(fit.model)
        if not self._optimizers:
            raise InputError("The model has no optimizer. Pass one to compile(), or keep it as an attribute.")
        backend = steps.backend_for(fit.model)
        self._backup = Backup(fit.callbacks)
        #: What was already done to these optimizers.
        self._applied = FitRecord.parse(self._optimizers[0].name)
        self._earlier = self._applied or self._backup.read()
        self._train, self._val = self._training_feed(sample, progress), self._validation_feed(progress)
        workload = KerasWorkload(fit.model, backend, self._epoch_of(self._train, "steps_per_epoch"), self._val, options)
        self._run = run = workload.run
        run.val_size_is_chosen = bool(self._val and self._given["validation_batch_size"])
        run.length = length.length_of(fit)
        self._rate_was_set = self._has_a_new_rate()
        self._old_batches = fit.batches_per_epoch or run.batches_per_epoch(run.batch_size or 1)
        self._keeps_recipe = options.effective_batch_size == "keep"
        if self._earlier and self._keeps_recipe:
            options = dataclasses.replace(options, effective_batch_size=self._recipe_of(self._earlier))
        if self._earlier and not options.base_batch_size:
            options = dataclasses.replace(options, base_batch_size=self._earlier.base_batch_size)
        elif not options.base_batch_size and self._train.batch_size and not self._keeps_recipe:
            own = min(self._train.batch_size, run.rows or self._train.batch_size)  # it need not split evenly
            options = dataclasses.replace(options, base_batch_size=own * run.accumulation)
        if earlier := self._sizes_to_keep(options, run):
            if earlier.accumulation_steps > 1:
                workload.expect_accumulation()
            run.notes.append("this continues an earlier fit, and keeps its effective batch")
        self._options, self._keeps_sizes = options, earlier is not None
        self.result = find_sizes(workload, options, progress, earlier)
        if self._rate_was_set:
            self.result = dataclasses.replace(
                self.result,
                lr_factor=1.0,
                base_batch_size=self.result.effective_batch_size,
                lr_reason="it was changed since the earlier fit, and is taken as meant for this batch",
            )

    def _has_a_new_rate(self) -> bool:
        """A scheduler's function gives unscaled rates whatever the optimizer held before."""
        final = self._applied.final_rate if self._applied else None
        if final is None or live_rate.schedulers_in(self._fit.callbacks):
            return False
        return not math.isclose(rates.stored_rate(self._optimizers[0]) or 0, final, rel_tol=1e-5)

    def _recipe_of(self, earlier: Record) -> int | Literal["keep"]:
        """The effective batch to keep, now that the optimizer's accumulation may be ours and not the user's."""
        if self._backup.will_restore or self._given["initial_epoch"]:
            return earlier.effective_batch_size
        own, base = self._train.batch_size or 1, earlier.base_batch_size or earlier.effective_batch_size
        wanted = base if base % own == 0 else own
        return "keep" if wanted == own * self._run.accumulation else wanted

    def _training_feed(self, sample: Any, progress: Progress) -> Feed:
        needs_length = not self._given["steps_per_epoch"]
        feed = feeds.feed_of(self._fit.training_data(), "training", progress, sample, needs_length)
        feed.batch_size = feed.batch_size or self._fit.array_batch_size
        if self._given["class_weight"] and isinstance(feed.template, tuple) and len(feed.template) == 2:
            feed.template = (*feed.template, np.ones(len(feed.template[1]), keras.config.floatx()))
        return feed

    def _validation_feed(self, progress: Progress) -> Feed | None:
        if self._given["validation_data"] is None:
            return None
        x, y, weights = keras.utils.unpack_x_y_sample_weight(self._given["validation_data"])
        feed = feeds.feed_of(
            keras.utils.pack_x_y_sample_weight(x, y, weights) if y is not None else x,
            "validation",
            progress,
            needs_length=False,
        )
        feed.batch_size = feed.batch_size or self._given["validation_batch_size"] or self._given["batch_size"] or 32
        return feed

    def _epoch_of(self, feed: Feed, steps: str) -> Feed:
        """With a number of steps, an epoch is that many batches, whatever the length of the data."""
        if not (self._given[steps] and feed.batch_size) or self._is_one_pass(feed, self._given[steps]):
            return feed
        return dataclasses.replace(feed, rows=self._given[steps] * feed.batch_size, rows_at_least=None)

    @staticmethod
    def _is_one_pass(feed: Feed, steps: int) -> bool:
        return steps == Run(feed.rows, drop_last=feed.drop_last).batches_per_epoch(feed.batch_size or 1)

    def _steps_for_the_same_rows(self, feed: Feed, steps: str, size: int) -> int | None:
        if not self._given[steps]:
            return None
        epoch = self._epoch_of(feed, steps)
        return Run(epoch.rows, drop_last=feed.drop_last and feed.rows is not None).batches_per_epoch(size)

    def _sizes_to_keep(self, options: Options, run: Run) -> Record | None:
        if self._earlier is None:
            # A backup from a run without batchfit brings its own rate along.
            own = run.effective_batch_size
            restores = self._backup.will_restore
            return Record(run.batch_size, own, run.accumulation) if restores and run.batch_size and own else None
        effective = self._earlier.effective_batch_size
        if options.effective_batch_size:
            wanted = (
                run.effective_batch_size if options.effective_batch_size == "keep" else options.effective_batch_size
            )
            keep = wanted == effective
        else:
            # A new fit may have other data or options. It keeps the size unless they call for another.
            most = training_space(options, run).maximum * run.devices * self._earlier.accumulation_steps
            resumes = self._backup.will_restore or self._given["initial_epoch"]
            keep = resumes or most == effective or (most > effective and self._earlier.limited_by_memory)
        return self._earlier if keep else None

    def apply(self) -> LiveRate:
        self._resize_data()
        live = self._change_rate()
        self._model.make_train_function(force=True)
        return live

    def _resize_data(self) -> None:
        size = self.result.global_batch_size
        # Keras peeks at the data as it builds an iterator, and a plain run would have had one peek only.
        is_stream = inspect.isgenerator(self._given["x"])
        with contextlib.nullcontext() if is_stream else feeds.preserving():
            steps = self._steps_for_the_same_rows(self._train, "steps_per_epoch", size)
            self._fit.train_on(self._train.resized(size), size, steps)
        if self._val and self.result.val_batch_size:
            size = self.result.val_batch_size * self._run.devices
            if self._val.drop_last:  # a batch larger than the data would leave none
                size = min(size, self._val.rows or size)
            steps = self._steps_for_the_same_rows(self._val, "validation_steps", size)
            self._fit.validate_on(self._val.resized(size), size, steps)

    def _change_rate(self) -> LiveRate:
        result, first = self.result, self._optimizers[0]
        batches = self._fit.batches_per_epoch or self._run.batches_per_epoch(result.batch_size)
        done = int(internals.step_counter(first).numpy())
        already, counted_in_old_steps = self._already_scaled(done, batches)
        stretch, speed = self._stretch(batches), 1 / self._pace(batches).stretch
        if speed > _MUCH_FASTER and batches and live_rate.is_sized_for(first, batches * self._given["epochs"]):
            speed = 1.0
            self.result = self.result.with_notes("your schedule is sized for this batch already, and keeps its pace")
        for optimizer in self._optimizers:
            self._change(optimizer, already, stretch)
            if rates.counts_steps(optimizer) and counted_in_old_steps:
                internals.step_counter(optimizer).assign(round(done * stretch))  # to stay at its place
        before = self._earlier.accumulation_steps if self._earlier else self._run.accumulation
        self._backup.change_accumulation(self._model, before, result.accumulation_steps)
        epochs, per_epoch = range(self._given["initial_epoch"], self._given["epochs"]), batches or _BATCHES_IF_UNKNOWN
        coming = live_rate.coming_rates(first, self._fit.callbacks, result.lr_factor, speed, epochs, per_epoch)
        has_own_warm_up = coming(0) < 0.99 * live_rate.peak_of(coming, len(epochs) * per_epoch)
        start, warm_up = self._plan_warm_up(result.lr_factor / already, batches, has_own_warm_up)
        self._write_record(start, warm_up)
        peak = live_rate.peak_of(coming, len(epochs) * per_epoch, None if self._keeps_sizes else warm_up)
        reason = result.lr_reason
        if already == result.lr_factor != 1:
            reason = "by an earlier fit; this one leaves the rate as it finds it"
        self.result = dataclasses.replace(self.result, learning_rate=peak, lr_reason=reason)
        return LiveRate(self._model, self._fit.callbacks, result.lr_factor, speed, warm_up, start)

    def _write_record(self, start: int, warm_up: WarmUp) -> None:
        result, run = self.result, self._run
        by_memory = (
            self._earlier.limited_by_memory if self._keeps_sizes and self._earlier else result.limited_by == "memory"
        )
        self._record: FitRecord | None = None
        is_untouched = (result.batch_size, result.accumulation_steps, result.lr_factor) == (
            run.batch_size,
            run.accumulation,
            1,
        )
        if not (self._keeps_recipe and is_untouched and self._earlier is None):
            self._record = FitRecord.of(result, warm_up.steps, warmup_start=start, limited_by_memory=by_memory)
            self._record.write_to(self._optimizers)
            self._backup.write(self._record)

    def _change(self, optimizer: Any, already: float, stretch: float) -> None:
        result = self.result
        if result.accumulation_steps != (optimizer.gradient_accumulation_steps or 1):
            with internals.strategy_scope(self._model):
                internals.set_accumulation(optimizer, result.accumulation_steps)
        factor = result.lr_factor / (already if self._applied or rates.is_number(optimizer) else 1)
        rates.scale(optimizer, factor, stretch)

    def _plan_warm_up(self, factor: float, batches: int | None, has_own: bool) -> tuple[int, WarmUp]:
        """The optimizer's step at which the ramp starts, and the ramp, counted in batches."""
        first, earlier, accumulation = self._optimizers[0], self._earlier, self.result.accumulation_steps
        if earlier and earlier.effective_batch_size == self.result.effective_batch_size:
            ramp = (earlier.warmup_start, earlier.warmup_steps)
            start, steps = (each // earlier.accumulation_steps * accumulation for each in ramp)
            return start, WarmUp(steps, self.result.lr_factor)
        pace = self._pace(batches, self._run.accumulation, accumulation)
        warm_up = WarmUp.plan(self._options, factor, pace.sure_steps(self._run.length), has_own)
        self.result = self.result.with_notes(*pace.notes, *warm_up.notes)
        return int(internals.step_counter(first).numpy()), WarmUp(warm_up.steps * accumulation, factor)

    def _already_scaled(self, done: int, batches: int | None) -> tuple[float, bool]:
        """The factor that the optimizer's rate holds, and whether its steps so far were of the previous size."""
        epochs, run = self._given["initial_epoch"], self._run
        if self._rate_was_set:
            return 1.0, False
        if self._applied:
            return self._applied.lr_factor, done > 0
        if not done or self._model.train_function or (epochs and done == epochs * (self._old_batches or 0)):
            return 1.0, done > 0
        if not (epochs and run.rows):
            could_be_scaled = not (batches and self._old_batches and done % batches and not done % self._old_batches)
            if not (could_be_scaled and rates.is_number(self._optimizers[0]) and self.result.lr_factor != 1):
                return 1.0, True
            warn(
                f"The optimizer was loaded with {done:,} steps behind it, and its rate may be scaled already, so it is "
                "left alone. Pass initial_epoch= to fit so that batchfit can tell, or compile the model again."
            )
            return self.result.lr_factor, False
        # Weights alone were loaded. They bring the rate but no record, so the steps per epoch must tell.
        if done == epochs * (batches or 0):
            return self.result.lr_factor, False
        options, effective = self._options, math.ceil(run.rows * epochs / done) * run.accumulation
        change = rate_change(
            options.base_batch_size, effective, options.lr_scaling, run.optimizer, options.max_lr_factor
        )
        return change.factor, False

    def _pace(self, batches: int | None, accumulated_before: int = 1, accumulated_now: int = 1) -> Pace:
        size = self.result.global_batch_size
        return Pace(
            math.ceil(self._old_batches / accumulated_before) if self._old_batches else math.inf,
            math.ceil(batches / accumulated_now) if batches else math.inf,
            size * accumulated_now / ((self._train.batch_size or size) * accumulated_before),
            self._given["epochs"] - self._given["initial_epoch"],
        )

    def _stretch(self, batches: int | None) -> float:
        """Keras's schedules count batches, not updates."""
        if self._applied and not self._rate_was_set:
            return self._applied.effective_batch_size / self._applied.accumulation_steps / self.result.global_batch_size
        return self._pace(batches).stretch

    def record_rate(self, live: LiveRate) -> None:
        """Once it is at its full value. After cuts on plateaus, loading the best weights would look like a new rate."""
        if self._record and not live.cuts_on_plateaus:
            self._record = dataclasses.replace(self._record, final_rate=rates.stored_rate(self._optimizers[0]))
            self._record.write_to(self._optimizers)

    def finish(self, live: LiveRate) -> None:
        """The rate is at its full value from here on, even if the run stopped during the warm-up."""
        if self._record:
            self._record = dataclasses.replace(self._record, warmup_steps=0)
            self._record.write_to(self._optimizers)
        self.record_rate(live)
