"""Keras's functions on TensorFlow."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.tensorflow.trainer import reduce_per_replica

from batchfit._backends.keras import internals, updates
from batchfit._backends.keras.recompute import recomputing
from batchfit._backends.keras.state import variables_in
from batchfit._backends.keras.step_functions.base import DONATED, HALF_UPDATED, Pass, Protection, Run, StepFunction
from batchfit._backends.keras.survey import Survey
from batchfit._backends.tensorflow.traces import forgetting_custom_gradients, inlining
from batchfit._data import batches
from batchfit._data.nodes import Batch
from batchfit._recovery.parts import Part, Slice
from batchfit._recovery.work import CannotRecoverError

#: Older releases draw each batch inside the graph of the step, as all do with several steps in an execution.
_DRAWS_IN_GRAPH = internals.release() < (3, 16)


class _OfEachReplica(Slice):
    """The batch is a list of the replicas' own. Its rows are those of the longest, and the others are cut in step."""

    @property
    def batch(self) -> Any:
        def cut(of_replica: Any) -> Any:
            rows = rows_in(of_replica)
            start, stop = (math.ceil(edge * rows / self._all_rows) for edge in (self._start, self._start + self.rows))
            return batches.cut(of_replica, rows, start, stop) if rows else of_replica

        return list(map(cut, self._whole))


def rows_in(batch: Batch) -> int:
    return batches.rows_of(batch) if tf.nest.flatten(batch)[0].shape[0] else 0


class Function(StepFunction):
    def __init__(self, model: keras.Model, kind: str, original: Callable[..., Any] | None) -> None:
        super().__init__(model, kind, original)
        self._strategy = model.distribute_strategy
        self._is_mirrored = self._strategy.num_replicas_in_sync > 1
        self._drawn = self._spec = None
        self._calls, self._has_given_away = 0, False
        self._saved: list[Any] = []
        #: Counts the updates that have begun, where a step can fail in the middle of one.
        self._begun: Any = None
        if original and kind == "train" and not (self.uses_xla or self._is_mirrored):
            # The step that is traced with it may outlive this object, so the function holds it.
            self._begun = vars(original).setdefault("updates_begun", tf.Variable(0, dtype=tf.int64, trainable=False))
        self._add, self._apply = self._compiled(self._sum, False), self._compiled(self._update, model.jit_compile)

    def _compiled(self, function: Callable[..., Any], uses_xla: bool) -> Callable[..., Any]:
        if self.model.run_eagerly:
            return function
        # TensorFlow counts traces by code object, and warns from the fifth on. A partial is counted by itself.
        return tf.function(functools.partial(function), jit_compile=uses_xla, reduce_retracing=True, autograph=False)

    def call(self, arguments: tuple[Any, ...], run: Run) -> Any:
        assert self.original
        if self.kind == "predict":
            return run(arguments[0][0])
        logs, has_drawn, self._spec = None, False, arguments[0].element_spec
        try:
            for batch in itertools.islice(arguments[0], self.model.steps_per_execution):
                self._drawn = batch
                logs, has_drawn = self.in_trial(batch, run), True
        finally:
            self._drawn = None
        # Each release of Keras has its own way to say that the data has run out.
        return logs if has_drawn else self.original(*arguments)

    def in_trial(self, batch: Batch, run: Run) -> Any:
        if not self._calls and self.protection is not Protection.NONE and self.is_built_in_step:
            self.model._symbolic_build(data_batch=batch)  # variables that the step makes could not be held
        try:
            return run(list(self._strategy.experimental_local_results(batch)) if self._is_mirrored else batch)
        finally:
            self._saved = []

    def as_part(self, batch: Batch) -> Part:
        if not self._is_mirrored:
            return Slice.of(batch)
        rows = max(map(rows_in, batch))
        return _OfEachReplica(batch, rows, 0, rows)

    def local_batches(self, batch: Batch) -> Sequence[Any]:
        return batch if self._is_mirrored else [batch]

    def _distributed(self, values: Sequence[Any]) -> Any:
        if not self._is_mirrored:
            return values[0]
        return self._strategy.experimental_distribute_values_from_function(
            lambda replica: values[replica.replica_id_in_sync_group]
        )

    def whole(self, batch: Batch) -> Any:
        self._has_given_away = self.uses_xla and self.kind == "train" and self.protection is not Protection.KEEPS_STATE
        is_as_drawn, batch = batch is self._drawn, self._distributed(self.local_batches(batch))
        if self.kind != "train":
            return self._original_step(batch, is_as_drawn)
        with updates.intercepted(self.model, self._marked):
            if self.original and not self.recomputed:
                return self._original_step(batch, is_as_drawn)
            return self._program(self._whole_program)(batch)

    def _original_step(self, batch: Batch, is_as_drawn: bool) -> Any:
        assert self.original
        if not (is_as_drawn and (_DRAWS_IN_GRAPH or self.model.steps_per_execution > 1)):
            return self.original([batch])
        # For the shapes that the data declares, and not for those of one batch, which would round differently.
        traces, original = vars(self.original).setdefault("traces", []), self.original
        if not (traces and traces[0] == self._spec):
            step = tf.function(lambda batch: original([batch]), input_signature=[self._spec], autograph=False)
            traces[:] = self._spec, step.python_function if self.model.run_eagerly else step
        return traces[1](batch)

    def _marked(self, update: updates.Update) -> Any:
        if self._begun is not None:
            updates.wait_for_gradients(self.model, update.gradients, then=lambda: self._begun.assign_add(1))
        elif not (self.uses_xla or self._is_mirrored):  # a trial is like the run
            updates.wait_for_gradients(self.model, update.gradients)
        return update.make()

    def _on_replicas(self, function: Callable[..., Any], *arguments: Any) -> Any:
        with inlining(), forgetting_custom_gradients(), recomputing(self.model, self.recomputed):
            return self._strategy.run(tf.autograph.experimental.do_not_convert(function), arguments)

    def _whole_program(self) -> Callable[..., Any]:
        def step(batch: Batch) -> Any:
            return reduce_per_replica(self._on_replicas(self.model.train_step, batch), self._strategy, "auto")

        return self._compiled(step, self.model.jit_compile)

    def without_update(self, batch: Batch, shares: Sequence[float], counts: bool) -> Pass:
        self._has_given_away, self._counts = False, counts
        share = self._distributed([tf.constant(share, "float64") for share in shares])
        return Pass(*self._program(self._part_program, counts)(self._distributed(self.local_batches(batch)), share))

    def _part_program(self) -> Callable[..., Any]:
        def step(batch: Batch, share: Any) -> tuple[Any, Any, Any]:
            def on_replica(user_batch: Any, replica_share: Any) -> tuple[Any, Any, Any]:
                diverted.share = replica_share
                logs, update = self.model.train_step(user_batch), self._the_update(diverted)
                self._optimizer, self._weights = update.optimizer, update.weights
                if not update.optimizer.built:  # it is then traced again, and reads the loss scale from its variable
                    with keras.name_scope(update.optimizer.name, caller=update.optimizer):
                        update.optimizer.build(update.weights)
                return logs, list(update.gradients), terms[0].count if self._counts else None

            with self._diverting(self._counts) as (diverted, terms):
                logs, gradients, count = self._on_replicas(on_replica, batch, share)
            return reduce_per_replica(logs, self._strategy, "auto"), gradients, count

        return self._compiled(step, self.model.jit_compile)

    def _sum(self, total: Any, gradients: Any, weight: Any) -> Any:
        def added(total: Any, gradients: Any) -> list[Any]:
            return [_added(earlier, gradient, weight) for earlier, gradient in zip(total, gradients, strict=True)]

        return self._strategy.run(tf.autograph.experimental.do_not_convert(added), (total, gradients))

    def added(self, total: Any, gradients: Any, weight: float) -> Any:
        if total is None and weight == 1:
            return gradients
        return self._add(total or [None] * len(gradients), gradients, tf.constant(weight, "float64"))

    def _update(self, gradients: Any, factor: Any) -> None:
        def apply(of_replica: Any) -> None:
            self._optimizer.apply([_added(None, gradient, factor) for gradient in of_replica], self._weights)

        self._strategy.run(tf.autograph.experimental.do_not_convert(apply), (gradients,))

    def update(self, gradients: Any, factor: float) -> None:
        self._saved, self._has_given_away = [], self.uses_xla
        self._apply(gradients, tf.constant(factor, "float64"))

    def survey(self, batch: Batch) -> Survey:
        def on_first_replica(of_replica: Any) -> None:
            with tf.distribute.ReplicaContext(self._strategy, 0) if self._is_mirrored else contextlib.nullcontext():
                self.model.train_step(of_replica)

        (survey := Survey(self.model)).run(on_first_replica, self.local_batches(batch)[0])
        return survey

    def values_of(self, variables: Sequence[Any]) -> list[Any]:
        return [tf.identity(variable.value.read_value()) for variable in variables]

    def _reader(self, keeps_state: bool) -> tuple[list[Any], Callable[[], list[Any]]]:
        """Reading copies nothing. It gives a second reference, which also keeps XLA from taking the memory over."""
        model = self.model
        variables = [
            *internals.untrained_variables(model),
            *(model.metrics_variables if self.kind != "predict" else ()),
        ]
        if keeps_state:
            variables += [*model.trainable_variables, *(slot for one in self.optimizers for slot in one.variables)]
        raw = [variable.value for variable in variables] + ([] if self._begun is None else [self._begun])
        read = tf.function(functools.partial(lambda: [variable.value() for variable in raw]), autograph=False)
        return variables, read.get_concrete_function()

    def before_step(self, updates: bool = True) -> None:
        if self._is_mirrored:
            return
        if self._calls < 3:  # the first steps make variables, and looking for them is slow
            self._readers, self._variable_count = functools.cache(self._reader), len(variables_in(self.model))
        self._calls += 1
        self._variables, read = self._readers(updates and self.protection is Protection.KEEPS_STATE)
        self._saved = []
        self._saved = read()

    def go_back(self, error: Exception) -> None:
        has_new_variables = self.kind == "train" and len(variables_in(self.model)) > self._variable_count
        if self._has_given_away or (self.uses_xla and has_new_variables):
            raise CannotRecoverError(DONATED)
        if self._begun is not None and int(self._begun) != int(self._saved[-1]):
            raise CannotRecoverError(HALF_UPDATED)
        saved, self._saved = self._saved, []
        self._restore(self._variables, saved[: len(self._variables)])


def _added(earlier: Any, gradient: Any, weight: Any) -> Any:
    if gradient is None:
        return earlier
    weight = tf.cast(weight, gradient.dtype)
    if not isinstance(gradient, tf.IndexedSlices):
        return gradient * weight if earlier is None else earlier + gradient * weight
    # An embedding's gradient lists the rows that were used, and is clipped as such a list.
    values, indices = gradient.values * weight, gradient.indices
    if isinstance(earlier, tf.IndexedSlices):
        values, indices = tf.concat([earlier.values, values], 0), tf.concat([earlier.indices, indices], 0)
    slices = tf.IndexedSlices(values, indices, gradient.dense_shape)
    return earlier + tf.convert_to_tensor(slices) if isinstance(earlier, tf.Tensor) else slices
