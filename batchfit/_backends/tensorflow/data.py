"""TensorFlow's kinds of data: its tensors, and a `tf.data.Dataset`."""

import dataclasses
from typing import Any

import tensorflow as tf

from batchfit._backends import registry
from batchfit._backends.tensorflow.pipelines import Pipeline, has_fixed_shapes
from batchfit._data import batches
from batchfit._data.data import Data, longest_batches, padded_to_the_longest
from batchfit._data.scan import Scan

for _kind in (tf.Tensor, tf.Variable, tf.RaggedTensor):
    batches.take.register(_kind, tf.gather)


@batches.take.register(tf.SparseTensor)
def _take_sparse(array: Any, indices: Any) -> Any:
    start, shape = [0] * (array.shape.rank - 1), [1, *array.shape[1:]]
    rows = [tf.sparse.slice(array, [row, *start], shape) for row in range(max(indices) + 1)]
    return tf.sparse.concat(0, [rows[index] for index in indices])


def from_pipeline(dataset: Any, scan: Scan | None) -> Data:
    with registry.random_state_kept(dataset):
        pipeline = Pipeline(dataset)
        data = Data(pipeline.rows, pipeline.batch_size, pipeline.drops_remainder, resized=pipeline.rebatch)
        if scan is None:
            return data
        scan.total = pipeline.rows or pipeline.distinct_rows
        data = dataclasses.replace(data, rows=scan.total, longest=pipeline.first_batch)
        finds_longest = scan.needs_longest and not has_fixed_shapes(dataset)
        counts_rows = scan.needs_length and data.rows is None and not pipeline.is_endless
        if not (finds_longest or counts_rows):
            return data
        found = longest_batches(pipeline.twin, scan)
    if counts_rows:
        data = dataclasses.replace(data, rows=scan.rows, rows_at_least=scan.rows_at_least)
    if finds_longest:
        data = dataclasses.replace(data, longest=padded_to_the_longest(found), notes=scan.notes(found.vary))
    return data
