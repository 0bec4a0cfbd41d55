"""A compiled Keras model and its data as a workload."""

from __future__ import annotations

import contextlib
import gc
import inspect
from collections.abc import Iterator
from typing import Any

import keras

from batchfit._backends import registry
from batchfit._backends.keras import feeds, internals, length, rates, steps
from batchfit._backends.keras.feeds import Feed
from batchfit._backends.keras.framework import Keras
from batchfit._core.errors import InputError, warn
from batchfit._core.options import Options
from batchfit._core.progress import Progress
from batchfit._core.units import format_bytes
from batchfit._trial import host_memory
from batchfit._trial.frames import Layers
from batchfit._trial.oom import is_oom
from batchfit._trial.snapshot import Snapshot
from batchfit._trial.workload import Run, Step, Weight, Workload


def _per_replica(size: int | None, replicas: int) -> int | None:
    return size and max(1, size // replicas)


class KerasWorkload(Workload):
    def __init__(self, model: Any, backend: steps.Backend, train: Feed, val: Feed | None, options: Options) -> None:
        self._model, self._backend, self._train, self._val = model, backend, train, val
        self.trains = options.training
        self._optimizers = internals.optimizers_of(model) if self.trains else []
        self._may_accumulate = False
        self._ballast: list[Any] = []
        #: Those that `fit` has yet to see. A running one has put the training set on the device already.
        self.arrays_to_come = [val.arrays] if val else []
        self._templates = {id(feed): backend.tensors(feed.template) for feed in (train, val) if feed}
        self.device = steps.device_of([model], self._ballast)
        first = self._optimizers[0] if self._optimizers else None
        self.run = Run(
            rows=train.rows,
            rows_at_least=train.rows_at_least,
            batch_size=_per_replica(train.batch_size, backend.replicas),
            devices=backend.replicas,
            accumulation=getattr(first, "gradient_accumulation_steps", None) or 1,
            drop_last=train.drop_last,
            optimizer=first and rates.facts(first, self._optimizers[1:]),
            averages=length.moving_averages(model),
            validates=val is not None,
            val_rows=val.rows if val else None,
            val_batch_size=_per_replica(val.batch_size, backend.replicas) if val else None,
            notes=[*train.notes, *(val.notes if val else ())],
        )
        if isinstance(options.effective_batch_size, int):
            self.expect_accumulation()
        if options.objective == "throughput":
            backend.keep_compiled(None)

    def expect_accumulation(self) -> bool:
        was_expected, self._may_accumulate = self._may_accumulate, self.run.accumulation == 1
        return self._may_accumulate != was_expected

    @contextlib.contextmanager
    def staged(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            # The trials' optimizer slots hang in cycles, and would be on the device beside those that `fit` builds.
            for clean_up in (gc.collect, self._backend.forget_steps, self._ballast.clear):
                stack.callback(clean_up)
            stack.enter_context(internals.parts_left_unbuilt(self._model))
            if self.trains or not self._model.built:
                internals.build(self._model, self._batch_to_build_on())
                self.run.averages = length.moving_averages(self._model)  # a model may make its layers as it is built
            if self._may_accumulate:
                # Keras keeps a sum of the gradients, and makes their mean beside it.
                self._ballast += [keras.ops.zeros(each.shape, each.dtype) for each in self._model.trainable_weights * 2]
            self._make_room_for_arrays()
            yield

    def _make_room_for_arrays(self) -> None:
        sizes = self._backend.copied_bytes(self.arrays_to_come)
        could_be_killed = self.device.on_host and sum(sizes) > host_memory.room().nbytes
        try:
            if not could_be_killed:
                self._ballast += [keras.ops.zeros((-(-nbytes // 4),), "float32") for nbytes in sizes]
                return
        except Exception as error:
            if not is_oom(error):
                raise
        self.run.notes.append(
            f"Keras copies whole arrays to the device, and these take {format_bytes(sum(sizes))}, which does not fit "
            f"on {self.device.name}; feed them in batches, from a PyDataset or a generator"
        )
        warn(self.run.notes[-1])

    def _batch_to_build_on(self) -> Any:
        """A model that has its batch size built in must get as far as the trials, which say so."""
        template, inputs = self._templates[id(self._train)], getattr(self._model, "inputs", None)
        fixed = inputs[0].shape[0] if inputs else None
        return self._backend.repeat(template, fixed) if fixed and self._backend.replicas == 1 else template

    def save(self) -> Snapshot:
        return Snapshot([Keras.saver, *registry.savers()], [self._model], for_trials=True)

    def train_step(self, size: int) -> Step:
        for optimizer in self._optimizers:
            if steps := optimizer.gradient_accumulation_steps:  # so that this batch is one that updates
                internals.step_counter(optimizer).assign(steps - 1)
        return self._step("train" if self.trains else "predict", self._train, size)

    def val_step(self, size: int) -> Step:
        assert self._val
        return self._step("test", self._val, size)

    def _step(self, kind: str, feed: Feed, size: int) -> Step:
        template = self._backend.tensors(feed.collate(size)) if feed.collate else self._templates[id(feed)]
        return self._backend.step(kind, template, size, static=feed.drop_last)

    def order_varies(self) -> bool:
        # Without a count from the allocator, one order cannot be told from another.
        return self._backend.order_varies() and self.device.in_use() is not None

    def forget_compiled(self) -> None:
        self._backend.forget_steps()

    def weights(self) -> list[Weight]:
        return Keras().weights([self._model])

    def layers(self) -> Layers:
        return Keras().layers([self._model])

    def optimizer_bytes(self) -> int | None:
        return Keras().optimizer_bytes([self._model])


def _is_plain(model: Any) -> bool:
    return all(getattr(type(model), name) is getattr(keras.Model, name) for name in ("train_step", "compute_loss"))


def for_call(model: Any, data: Any, sample: Any, val_data: Any, options: Options, progress: Progress) -> Workload:
    if options.training and not model.compiled:
        raise InputError("The Keras model is not compiled. Call model.compile() first, or pass training=False.")
    backend = steps.backend_for(model)
    if data is None or (sample is not None and inspect.isgenerator(data)):
        train = Feed(feeds.from_arrays(sample, "sample").template)
    else:
        feeds.refuse_generator(data, "training")
        train = feeds.feed_of(data, "training", progress, sample)
    if options.training and model.loss and not isinstance(train.template, tuple | list) and _is_plain(model):
        raise InputError("The data has no targets, and the model was compiled with a loss. Pass it as (x, y).")
    feeds.refuse_generator(val_data, "validation")
    val = None if val_data is None else feeds.feed_of(val_data, "validation", progress, needs_length=False)
    workload = KerasWorkload(model, backend, train, val, options)
    workload.arrays_to_come.append(train.arrays)
    return workload
