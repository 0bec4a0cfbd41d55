"""A compiled Keras model and its data as a workload."""

import contextlib
import dataclasses
import gc
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras

from batchfit._backends import registry
from batchfit._backends.keras import inputs, internals, observing, rates, steps
from batchfit._backends.keras.framework import FRAMEWORK
from batchfit._backends.keras.generators import refuse_generator
from batchfit._backends.keras.known import Known
from batchfit._backends.keras.layer_internals import is_built_in
from batchfit._backends.keras.step_functions import step_function
from batchfit._backends.keras.step_functions.base import Protection, StepFunction
from batchfit._backends.keras.work import TrainStep
from batchfit._core.errors import InputError, warn
from batchfit._core.options import Options
from batchfit._core.progress import Progress
from batchfit._core.units import format_bytes
from batchfit._data import array_ops, nodes
from batchfit._data.columns import count_rows
from batchfit._data.data import Data
from batchfit._data.scan import Scan
from batchfit._plan.run import MovingAverage, Run, Sizes
from batchfit._trial import host_memory
from batchfit._trial.device import Step
from batchfit._trial.observation import Call, StepSeen
from batchfit._trial.oom import is_oom
from batchfit._trial.snapshot import Snapshot
from batchfit._trial.workload import Anatomy, LayerInputs, Workload


def for_fit(data: Data) -> Data:
    """The data, with its batches as a train step gets them."""
    if not any(map(nodes.is_array, nodes.leaves(smallest_batch(data)))):
        raise InputError("There is no array in the data. Pass arrays or tensors, rows first.")
    as_tuples = data.with_batches_changed(lambda batch: tuple(batch) if isinstance(batch, list) else batch)
    return as_tuples.converted(array_ops.as_numpy)


def smallest_batch(data: Data, wanted: int = 2) -> Any:
    """A batch of `wanted` rows, or of the user's size where the data cannot be had at another."""
    with registry.random_state_kept(data.source):
        if data.fixed or not data.batch_size:
            return data.batch((data.fixed and data.batch_size) or wanted)
        try:
            return data.batch(wanted)
        except Exception:  # its collate function has the size built in, which the trials will find too
            return data.batch(data.batch_size)


def scanned(source: Any, scan: Scan, sample: Any = None) -> Data:
    if sample is not None and any(map(nodes.is_array, nodes.leaves(sample))):
        count_rows(sample, "sample")
    return for_fit(Data().with_sample(sample) if source is None else registry.scanned(source, scan, sample))


class KerasWorkload(Workload):
    can_accumulate = True

    def __init__(self, backend: steps.Backend, run: Run, options: Options, arrays_to_come: Sequence[Any]) -> None:
        """`arrays_to_come` are those that `fit` has yet to put on the device."""
        self._model, self._backend, self._arrays_to_come = backend.model, backend, arrays_to_come
        self.trains = options.training
        self._optimizers = internals.optimizers_of(self._model) if self.trains else []
        self.can_recompute = self.trains
        self.known = Known(self._model, options.loss_reduction)
        #: How the run's steps can outlive an error, where XLA would take their state.
        self.protection = Protection.NONE
        self._function: StepFunction | None = None
        self._observer: observing.Observer | None = None
        self._ballast: list[Any] = []
        self._sums: list[Any] = []
        self._layer_inputs: dict[int, LayerInputs] = {}
        self.device = steps.device_of([self._model], lambda: [*self._ballast, *self._sums])
        self.device.run_survives_errors = backend.recovers
        first = self._optimizers[0] if self._optimizers else None
        self.run = dataclasses.replace(
            run,
            devices=backend.replicas,
            accumulation=getattr(first, "gradient_accumulation_steps", None) or 1,
            optimizer=first and rates.facts(first, self._optimizers[1:]),
            averages=_moving_averages(self._model),
        )
        if options.objective == "throughput":
            backend.keep_compiled(None)

    @contextlib.contextmanager
    def staged(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            # The trials' optimizer slots hang in cycles, and would be on the device beside those that `fit` builds.
            for clean_up in (gc.collect, self.forget_compiled, self._ballast.clear, self._sums.clear):
                stack.callback(clean_up)
            stack.enter_context(internals.parts_left_unbuilt(self._model))
            if self.trains or not self._model.built:
                internals.build(self._model, self._batch_to_build_on(), self.run.batch_size, self.trains)
                # A model may make its layers as it is built.
                self.run = dataclasses.replace(self.run, averages=_moving_averages(self._model))
            self.ready()
            self._make_room_for_arrays()
            yield

    def ready(self) -> None:
        if not self.accumulates or self._optimizers[0].gradient_accumulation_steps:
            self._sums.clear()
        elif not self._sums:  # a sum of the gradients is kept, and the next sum or their mean is made beside it
            self._sums += [keras.ops.zeros(weight.shape, weight.dtype) for weight in self._model.trainable_weights * 2]

    def survives_errors(self, spare_bytes: float) -> bool:
        if not (self._backend.dies_of_errors and self._backend.recovers):
            return True
        self.protection = Protection.within(spare_bytes, self._model)
        return self.protection is not Protection.NONE

    def why_not_regrouped(self, recipe: Sizes, size: int) -> str | None:
        if recipe.batch_size == self.run.batch_size:
            return "Keras counts batches for its schedules, averages and callbacks"
        if any(optimizer.use_ema for optimizer in self._optimizers):
            return "Keras moves its average of the weights at every batch"
        return None

    def _make_room_for_arrays(self) -> None:
        sizes = self._backend.copied_bytes(self._arrays_to_come)
        could_be_killed = self.device.on_host and sum(sizes) > host_memory.room().nbytes
        try:
            if not could_be_killed:
                self._ballast += [keras.ops.zeros((-(-nbytes // 4),), "float32") for nbytes in sizes]
                return
        except Exception as error:
            if not is_oom(error):
                raise
        note = (
            f"Keras copies whole arrays to the device, and these take {format_bytes(sum(sizes))}, which does not fit "
            f"on {self.device.name}; feed them in batches, from a PyDataset or a generator"
        )
        self.run = self.run.with_note(note)
        warn(note)

    def _batch_to_build_on(self) -> Any:
        """A model that has its batch size built in must get as far as the trials, which say so."""
        declared = getattr(self._model, "inputs", None)
        fixed = declared[0].shape[0] if declared and self._backend.replicas == 1 else None
        return self._backend.tensors(smallest_batch(self.run.data, fixed or 2))

    def save(self) -> Snapshot:
        return Snapshot(registry.savers(), [self._model], for_trials=True)

    def train_step(self, size: int, draw: int) -> Step:
        for optimizer in self._optimizers:
            if accumulation := optimizer.gradient_accumulation_steps:  # so that this batch is one that updates
                internals.step_counter(optimizer).assign(accumulation - 1)
        if self.under_step:
            return self._step_under(self.under_step, size, draw)
        step = self._step("train" if self.trains else "predict", self.run.data, size, draw)
        if keras.backend.backend() == "torch" and self._model.jit_compile:  # it would compile the note-taking too
            return step

        def noting_step() -> object:
            with inputs.noted_in(self._layer_inputs.setdefault(size, LayerInputs())):
                return step()

        return noting_step

    def _step_under(self, execute: Callable[[Any, Any], Any], size: int, draw: int) -> Step:
        function = self._function = self._function or step_function(self._model, "train")
        rows = self.run.data.batch(size, draw)
        batch, *others = (self._backend.placed(rows) for _ in range(1 + self._backend.extra_batches()))

        def run(given: Any) -> Any:
            return execute(given, TrainStep(function, self.known, given))

        return lambda: (function.in_trial(batch, run), others)[0]

    def val_step(self, size: int, draw: int) -> Step:
        assert self.run.validation
        return self._step("test", self.run.validation, size, draw)

    def _step(self, kind: str, data: Data, size: int, draw: int) -> Step:
        rows = data.batch(size, draw)
        return self._backend.step(kind, rows, size, static=data.drop_last)

    def note_calls(self, size: int, calls: list[Call]) -> None:
        observing.note_calls(self._model, self._eager_batch(size, 0), self.trains, calls)

    def scaled_optimizers(self) -> Sequence[Any]:
        return self._optimizers

    def step_seen(self, size: int, draw: int) -> StepSeen:
        self._observer = self._observer or observing.Observer(self._model)
        return self._observer.step_seen(self._eager_batch(size, draw))

    def _eager_batch(self, size: int, draw: int) -> Any:
        return self._backend.tensors(keras.tree.lists_to_tuples(self.run.data.batch(size, draw)))

    def layer_inputs(self, sizes: Sequence[int], draw: int) -> list[LayerInputs]:
        # A compiled step calls its layers only as it is traced, so these were noted on the way.
        if len(self._layer_inputs) < 2 and not _is_all_built_in(self._model):  # the trials were remembered
            for size in sizes[:2]:
                self.device.wait(self.train_once(size, draw))
        return [seen for size in sizes if (seen := self._layer_inputs.get(size))][:2]

    def order_varies(self) -> bool:
        # Without a count from the allocator, one order cannot be told from another.
        return self._backend.order_varies and self.device.in_use() is not None

    def forget_compiled(self) -> None:
        self._backend.forget_steps()
        self._function = self._observer = None

    def memory_settings(self) -> object:
        model = self._model
        layers = [(layer.dtype_policy.name, _rows_built_for(layer)) for layer in internals.layers_of(model)]
        return keras.backend.backend(), model.jit_compile, model.steps_per_execution, layers

    def anatomy(self) -> Anatomy:
        return FRAMEWORK.anatomy([self._model])


def _rows_built_for(layer: keras.Layer) -> object:
    """The shape of one row of its input, where it has a single one."""
    shape = (keras.Layer.get_build_config(layer) or {}).get("input_shape")
    return tuple(shape[1:]) if isinstance(shape, tuple | list) else None


def _moving_averages(model: keras.Model) -> tuple[MovingAverage, ...]:
    found = [
        MovingAverage(f"{layer.name} ({type(layer).__name__})", layer.momentum, "momentum", follows_batches=True)
        for layer in internals.batch_norms_of(model)
    ]
    found += [
        MovingAverage(f"the EMA of {type(optimizer).__name__}", optimizer.ema_momentum, "ema_momentum")
        for optimizer in internals.optimizers_of(model)
        if optimizer.use_ema
    ]
    return tuple(average for average in found if 0 < average.decay < 1)


def _is_plain(model: keras.Model) -> bool:
    return all(getattr(type(model), name) is getattr(keras.Model, name) for name in ("train_step", "compute_loss"))


def _is_all_built_in(model: keras.Model) -> bool:
    layers = [model, *internals.layers_of(model)]
    return all(is_built_in(type(layer)) and not isinstance(layer, keras.layers.Lambda) for layer in layers)


def for_call(
    model: keras.Model, data: Any, sample: Any, val_data: Any, options: Options, progress: Progress
) -> Workload:
    if options.training and not model.compiled:
        raise InputError("The Keras model is not compiled. Call model.compile() first, or pass training=False.")
    backend = steps.backend_for(model)
    if sample is not None and inspect.isgenerator(data):
        data = None
    refuse_generator(data, "training")
    train = scanned(data, Scan(progress, "training"), sample)
    if options.training and model.loss and not isinstance(smallest_batch(train), tuple) and _is_plain(model):
        raise InputError("The data has no targets, and the model was compiled with a loss. Pass it as (x, y).")
    refuse_generator(val_data, "validation")
    val = None if val_data is None else scanned(val_data, Scan(progress, "validation", needs_length=False))
    return KerasWorkload(backend, Run(train, val), options, [val and val.arrays, train.arrays])
