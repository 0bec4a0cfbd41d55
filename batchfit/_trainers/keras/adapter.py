"""A running `model.fit`: its data, its optimizers, and the plan that they have trained with."""

import contextlib
import dataclasses
import inspect
import math
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from batchfit._backends import registry
from batchfit._backends.keras import internals, layer_internals, rates, steps
from batchfit._backends.keras.workload import KerasWorkload, for_fit, scanned
from batchfit._core.attributes import declared
from batchfit._core.errors import InputError, warn
from batchfit._core.options import Options
from batchfit._core.progress import Progress
from batchfit._data.batches import rows_in
from batchfit._data.data import Data, Harm, Mismatch, from_arrays, other_rows
from batchfit._data.nodes import Batch
from batchfit._data.scan import Scan
from batchfit._plan.curve import highest
from batchfit._plan.history import History
from batchfit._plan.pace import MUCH_FASTER, Pace
from batchfit._plan.plan import FoundRate, Plan, WarmUp
from batchfit._plan.run import Run
from batchfit._trainers import user_code
from batchfit._trainers.driver import TrainerAdapter
from batchfit._trainers.keras import live_rate
from batchfit._trainers.keras.internals import Fit, callbacks_in
from batchfit._trainers.keras.length import length_of
from batchfit._trainers.keras.record import Backup, Record

#: How far ahead the rate is looked at where an epoch's length is not known.
_BATCHES_IF_UNKNOWN = 10_000


def _epoch_of(data: Data, steps: int | None) -> Data:
    """With a number of steps, an epoch is that many batches, whatever the length of the data."""
    if not (steps and data.batch_size) or steps == data.batches_per_epoch(data.batch_size):
        return data
    return dataclasses.replace(data, rows=steps * data.batch_size, rows_at_least=None)


def _validated_by(data: Data, steps: int | None) -> Data:
    """Allows only sizes that end at the same row, where `steps` stops short of the data's end."""
    user_batches = data.batches_per_epoch(data.batch_size or 1)
    if not steps or (user_batches and steps >= user_batches and not data.is_endless):
        return data
    rows = steps * (data.batch_size or 1)

    def check(size: int, exact: bool) -> Mismatch | None:
        # A pipeline that repeats may have a short batch at the end of each round.
        if rows % size or rows > (data.rows or rows):
            return other_rows(size)
        return data.check(size, exact)

    return dataclasses.replace(data, check=check)


def _resized(data: Data, size: int, steps: int | None) -> tuple[Any, int, int | None]:
    """What `fit` is to batch (None: the same arrays), the size, and the steps that cover the same rows."""
    if _keeps_its_batches(data, size):
        user_size = data.batch_size or size
        return data.resized(user_size) if data.resized else (batch for batch in data.replay), user_size, steps
    epoch = Data(_epoch_of(data, steps).rows, drop_last=data.drop_last and data.rows is not None)
    return data.resized(size) if data.resized else None, size, epoch.batches_per_epoch(size) if steps else None


def _keeps_its_batches(data: Data, size: int) -> bool:
    return bool(data.fixed) or size == data.batch_size


def _is_left_alone(data: Data, size: int) -> bool:
    """What was drawn from a stream has to be put back in front of it, even at the user's own size."""
    return _keeps_its_batches(data, size) and data.replay is None


def _with_weights(batch: Batch) -> Any:
    """The batch with sample weights, as `class_weight` adds them."""
    is_pair = isinstance(batch, tuple) and len(batch) == 2
    return (*batch, np.ones(rows_in(batch[1]), keras.config.floatx())) if is_pair else batch


def earlier_plan(model: keras.Model, arguments: dict[str, Any]) -> Plan | None:
    """The plan that the model's optimizers hold, or else its backup."""
    records = (Record.parse(optimizer.name) for optimizer in internals.optimizers_of(model))
    record = next(records, None) or Backup(callbacks_in(arguments)).read()
    return record.plan if record else None


def _settings_of(model: keras.Model) -> Iterator[object]:
    for layer in (model, *internals.layers_of(model)):
        yield layer.function if isinstance(layer, keras.layers.Lambda) else type(layer)
        for value in layer_internals.users_attributes(layer).values():
            if not isinstance(value, keras.Layer):
                yield declared(value, "__wrapped__", value)  # TensorFlow's tracked dicts are proxies


class KerasAdapter(TrainerAdapter):
    def __init__(self, fit: Fit, options: Options, sample: Any, progress: Progress) -> None:
        self._fit, self._model, self._given, self._options = fit, fit.model, fit.arguments, options
        self._optimizers = internals.optimizers_of(fit.model)
        if not self._optimizers:
            raise InputError("The model has no optimizer. Pass one to compile(), or keep it as an attribute.")
        self._backend = backend = steps.backend_for(fit.model)
        backend.recovers = options.recover and steps.can_recover(fit.model)
        self._backup = Backup(fit.callbacks)
        #: What was already done to these optimizers.
        self._applied = Record.parse(self._optimizers[0].name)
        self._earlier = self._applied or self._backup.read()
        self._record: Record | None = None
        self._train, self._val = self._training_data(sample, progress), self._validation_data(progress)
        epoch = _epoch_of(self._train, self._given["steps_per_epoch"])
        is_chosen = bool(self._val and self._given["validation_batch_size"])
        run = Run(
            epoch,
            self._val,
            step=user_code.facts_from([*fit.callbacks, fit.model]),
            length=length_of(fit),
            val_size_is_chosen=is_chosen,
        )
        self.workload = KerasWorkload(backend, run, options, [self._val and self._val.arrays])
        self.workload.has_executor, self.workload.model = True, fit.model
        self.workload.model_settings = [id(self._optimizers[0]), fit.model.loss, *_settings_of(fit.model)]
        self.workload.outlives_errors = backend.recovers and not backend.dies_of_errors
        self.workload.can_split = options.recover and steps.can_evaluate_in_parts(fit.model)
        if (
            self._applied and self._applied.plan.users_accumulation
        ):  # the optimizer's is an earlier fit's, not the user's
            self.workload.run = dataclasses.replace(
                self.workload.run, accumulation=self._applied.plan.users_accumulation
            )
        self._user_batches = self._batches_per_epoch(self._train.batch_size or 1)
        self._has_new_rate = self._rate_differs_from_record()

    def _training_data(self, sample: Any, progress: Progress) -> Data:
        steps = self._given["steps_per_epoch"]
        scan = Scan(progress, "training", needs_length=not steps, epoch_batches=steps)
        data = scanned(self._fit.training_data(), scan, sample)
        if data.arrays is not None and sample is None and not self._given["shuffle"]:
            data = for_fit(from_arrays(data.arrays, "the training data", shuffles=False))
        if self._given["class_weight"]:
            data = data.with_batches_changed(_with_weights)
        if self._backend.needs_even_batches and (data.rows or 0) % self._backend.replicas and not data.drop_last:
            uneven = Mismatch("another size might reach the last rows, which the devices cannot share", Harm.FAILURE)
            data = dataclasses.replace(data, check=lambda size, exact: uneven)
        return dataclasses.replace(data, batch_size=data.batch_size or self._fit.array_batch_size)

    def _validation_data(self, progress: Progress) -> Data | None:
        if self._given["validation_data"] is None:
            return None
        x, y, weights = keras.utils.unpack_x_y_sample_weight(self._given["validation_data"])
        source = x if y is None else keras.utils.pack_x_y_sample_weight(x, y, weights)
        steps = self._given["validation_steps"]
        data = scanned(source, Scan(progress, "validation", needs_length=False, epoch_batches=steps))
        size = data.batch_size or self._given["validation_batch_size"] or self._given["batch_size"] or 32
        return _validated_by(dataclasses.replace(data, batch_size=size), steps)

    def _batches_per_epoch(self, size: int) -> int | None:
        """`size` is the one that the fit's data has now."""
        return self._fit.batches_per_epoch or self.workload.run.data.batches_per_epoch(size)

    def _batches_done(self) -> int:
        return int(internals.step_counter(self._optimizers[0]).numpy())

    def _rate_differs_from_record(self) -> bool:
        """A scheduler's function gives unscaled rates whatever the optimizer held before."""
        final = self._applied.final_rate if self._applied else None
        if final is None or live_rate.schedulers_in(self._fit.callbacks):
            return False
        return not math.isclose(rates.stored_rate(self._optimizers[0]) or 0, final, rel_tol=1e-5)

    def recall(self) -> History:
        if self._earlier:
            return History(self._earlier.plan, resumes=self._backup.will_restore or self._given["initial_epoch"] > 0)
        return History(restores_rate=self._backup.will_restore)  # a backup from a run without batchfit

    def resize(self, plan: Plan, val_batch_size: int | None) -> None:
        run, size = self.workload.run, plan.global_batch_size
        train = dataclasses.replace(self._train, fixed=run.data.fixed)
        if not _is_left_alone(train, size):
            # Keras peeks at the data as it builds an iterator, and a plain run would have had one peek only.
            is_generator = inspect.isgenerator(self._given["x"])
            with contextlib.nullcontext() if is_generator else registry.random_state_kept(train.source):
                self._fit.train_on(*_resized(train, size, self._given["steps_per_epoch"]))
        if self._val and val_batch_size and not _is_left_alone(self._val, size := val_batch_size * run.devices):
            self._fit.validate_on(*_resized(self._val, size, self._given["validation_steps"]))

    def put_drawn_rows_back(self) -> None:
        """Gives the fit its data at the user's sizes, for a run that goes on without a plan."""
        run = self.workload.run
        user_sizes = run.sizes_at(run.batch_size or 1, run.accumulation)
        self.resize(
            Plan(user_sizes.batch_size, user_sizes.effective_batch_size, user_sizes.accumulation_steps),
            run.val_batch_size,
        )

    def rate_was_set_by_user(self, plan: Plan) -> bool:
        return self._has_new_rate

    def scale_rate(self, plan: Plan) -> FoundRate:
        first, done, notes = self._optimizers[0], self._batches_done(), []
        batches = self._batches_per_epoch(plan.global_batch_size)
        held, counted_at_old_size = self._held_factor(plan, done, batches)
        stretch = self._pace(plan, 1, 1).stretch  # Keras's schedules count batches, not updates
        self._speed = 1 / stretch
        if self._speed > MUCH_FASTER and batches and live_rate.is_sized_for(first, batches * self._given["epochs"]):
            self._speed = 1.0
            notes.append("your schedule is sized for this batch already, and keeps its pace")
        if self._applied and not self._has_new_rate:
            stretch = self._applied.plan.global_batch_size / plan.global_batch_size
        for optimizer in self._optimizers:
            if plan.accumulation_steps != (optimizer.gradient_accumulation_steps or 1):
                with internals.strategy_scope(self._model):
                    internals.set_accumulation(optimizer, plan.accumulation_steps)
            holds_it = self._applied or rates.is_number(optimizer)  # weights bring a number, but no schedule
            rates.scale(optimizer, plan.lr_factor / held if holds_it else plan.lr_factor, stretch)
            if rates.counts_steps(optimizer) and counted_at_old_size:
                internals.step_counter(optimizer).assign(round(done * stretch))  # to stay at its place
        before = self._earlier.plan.accumulation_steps if self._earlier else self.workload.run.accumulation
        self._backup.change_accumulation(self._model, before, plan.accumulation_steps)
        epochs, per_epoch = range(self._given["initial_epoch"], self._given["epochs"]), batches or _BATCHES_IF_UNKNOWN
        self._coming = live_rate.coming_rates(
            first, self._fit.callbacks, plan.lr_factor, self._speed, epochs, per_epoch
        )
        self._last_batch = max(0, len(epochs) * per_epoch - 1)
        updates_done = self._batches_done() / plan.accumulation_steps
        return FoundRate(self._coming(0), highest(self._coming, self._last_batch), held, updates_done, tuple(notes))

    def _held_factor(self, plan: Plan, done: int, batches: int | None) -> tuple[float, bool]:
        """The factor that the optimizer's rate holds, and whether its steps so far were of the previous size."""
        epochs, run, user_batches = self._given["initial_epoch"], self.workload.run, self._user_batches
        if self._has_new_rate:
            return 1.0, False
        if self._applied:
            return self._applied.plan.lr_factor, done > 0
        if not done or self._model.train_function or (epochs and done == epochs * (user_batches or 0)):
            return 1.0, done > 0
        # Weights alone were loaded. They bring the rate but no record, so the steps per epoch must tell.
        if epochs and run.rows:
            if done == epochs * (batches or 0):
                return plan.lr_factor, False
            return plan.rule.factor(math.ceil(run.rows * epochs / done) * run.accumulation), False
        ran_at_user_size = batches and user_batches and done % batches and not done % user_batches
        if ran_at_user_size or not rates.is_number(self._optimizers[0]) or plan.lr_factor == 1:
            return 1.0, True
        warn(
            f"The optimizer was loaded with {done:,} steps behind it, and its rate may be scaled already, so it is "
            "left alone. Pass initial_epoch= to fit so that batchfit can tell, or compile the model again."
        )
        return plan.lr_factor, False

    def pace(self, plan: Plan) -> Pace:
        return self._pace(plan, self.workload.run.accumulation, plan.accumulation_steps)

    def _pace(self, plan: Plan, user_batches_per_step: int, batches_per_step: int) -> Pace:
        size, batches = plan.global_batch_size, self._batches_per_epoch(plan.global_batch_size)
        return Pace(
            math.ceil(self._user_batches / user_batches_per_step) if self._user_batches else math.inf,
            math.ceil(batches / batches_per_step) if batches else math.inf,
            size * batches_per_step / ((self._train.batch_size or size) * user_batches_per_step),
            self._given["epochs"] - self._given["initial_epoch"],
        )

    def start(self, plan: Plan) -> float:
        run, done = self.workload.run, self._batches_done()
        has_user_sizes = (plan.batch_size, plan.accumulation_steps) == (run.batch_size, run.accumulation)
        is_untouched = has_user_sizes and plan.lr_factor == 1
        if self._earlier or not (is_untouched and self._options.effective_batch_size == "keep"):
            self._record = Record(plan)
            self._record.write_to(self._optimizers)
            self._backup.write(self._record)
        earlier = self._earlier.plan if self._earlier else None
        self._live_rate = live = live_rate.LiveRate(self._model, self._fit.callbacks, plan, self._speed, earlier)
        self._model.make_train_function(force=True)
        return highest(lambda batch: self._coming(batch) * live.share_at(done + batch), self._last_batch)

    def before_batch(self, starts_epoch: bool) -> None:
        was_active = self._live_rate.is_active
        if was_active or starts_epoch:
            self._live_rate.before_batch(starts_epoch)
        if was_active and not self._live_rate.is_active:
            self._record_rate()  # for the checkpoints that are saved from here on

    def finish(self) -> None:
        """The rate is at its full value from here on, even if the run stopped during the warm-up."""
        self._live_rate.finish()
        if self._record:
            self._record = Record(dataclasses.replace(self._record.plan, warm_up=WarmUp()))
        self._record_rate()

    def _record_rate(self) -> None:
        if self._record:
            # After cuts on plateaus, loading the best weights would look like a new rate.
            final = None if self._live_rate.cuts_on_plateaus else rates.stored_rate(self._optimizers[0])
            Record(self._record.plan, final).write_to(self._optimizers)
