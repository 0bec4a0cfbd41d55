"""TensorFlow's kinds of data: its tensors, and a `tf.data.Dataset`."""

import dataclasses
import itertools
from typing import Any

import tensorflow as tf

from batchfit._backends import registry
from batchfit._backends.ready_made import Survey, counted, regrouping_check
from batchfit._backends.tensorflow.pipelines import Pipeline, first_batches, has_fixed_shapes
from batchfit._data import array_ops
from batchfit._data.data import Data, Mismatch
from batchfit._data.scan import Scan

for _kind in (tf.Tensor, tf.Variable, tf.RaggedTensor):
    array_ops.take.register(_kind, tf.gather)


@array_ops.take.register(tf.SparseTensor)
def _take_sparse(array: Any, indices: Any) -> Any:
    start, shape = [0] * (array.shape.rank - 1), [1, *array.shape[1:]]
    rows = {row: tf.sparse.slice(array, [row, *start], shape) for row in set(indices)}
    return tf.sparse.concat(0, [rows[index] for index in indices])


@array_ops.sliced.register(tf.SparseTensor)
def _sliced_sparse(array: Any, start: int, stop: int) -> Any:
    return tf.sparse.slice(array, [start] + [0] * (array.shape.rank - 1), [stop - start, *array.shape[1:]])


@array_ops.values_in.register(tf.RaggedTensor)
def _values_in_ragged(array: Any) -> int:
    return array.flat_values.shape.num_elements()


@array_ops.concatenate.register(tf.RaggedTensor)
def _concatenate_ragged(array: Any, others: Any, axis: int = 0) -> Any:
    return tf.concat([array, *others], axis)


def from_pipeline(dataset: Any, scan: Scan | None) -> Data:
    with registry.random_state_kept(dataset):
        stream = first_batches(dataset)
        first = next(stream, None)
        pipeline, survey = Pipeline(dataset, first), Survey()
        rows = pipeline.rows or (pipeline.distinct_rows if scan else None)
        data = Data(rows, pipeline.batch_size, pipeline.drops_remainder, is_endless=pipeline.is_endless, source=dataset)
        finds_longest = scan and scan.needs_longest and (pipeline.fixed or not has_fixed_shapes(dataset))
        counts_rows = scan and scan.needs_length and rows is None and not pipeline.is_endless
        if scan and (finds_longest or counts_rows):
            scan.total = rows
            survey.see(scan.over(counted(itertools.chain([first], stream))))
            data = data.with_notes(*scan.notes(survey.longest.vary)) if finds_longest else data
        else:
            survey.see_enough_for_trials(itertools.chain([first], () if pipeline.may_not_start_over else stream))
        del stream  # a shuffle's buffer goes with it
    if scan and counts_rows:
        data = dataclasses.replace(data, rows=scan.rows, rows_at_least=scan.rows_at_least)
    if reason := pipeline.fixed or (pipeline.is_regrouped and survey.why_not_cut()):
        if scan and scan.complete:  # batches of several sizes were counted by their rows
            data = dataclasses.replace(data, rows=survey.count * pipeline.batch_size)
        return survey.as_fixed(data, reason)
    layout_check = regrouping_check(survey, pipeline.batch_size)

    def check(size: int, exact: bool) -> Mismatch | None:
        with registry.random_state_kept(dataset):
            return pipeline.mismatch(size, exact) or layout_check(size, exact)

    return dataclasses.replace(data, resized=pipeline.rebatch, check=check, trial_rows=survey.rows())
