"""Asks TensorFlow's pool for a block that is more than half of what is left, and prints the MiB that were read.

Beside each reading stands whether the summary calls it coarse.
"""

import json
from unittest import mock

import tensorflow as tf

import batchfit
from batchfit._backends.tensorflow import allocations
from batchfit._backends.tensorflow.device import TensorFlowDevice
from tools.rig import tensorflow_pool


def peak():
    result = batchfit.find_max_batch(
        lambda size: tf.zeros((size, 1 << 18)), state=(), min_batch_size=150, max_batch_size=150
    )
    return result.trials[-1].peak_bytes >> 20, "coarser readings" in str(result)


tensorflow_pool.take_in_one_piece()
peaks = {"own profiler": peak()}
with tf.profiler.experimental.Profile("logs"):
    peaks["user's profiler"] = peak()
with mock.patch.object(allocations, "_events", return_value=[]):
    peaks["no events"] = peak()

# As on a GPU, where a tensor of 2^31 values ends the process. Here the bound is a million.
with mock.patch.object(TensorFlowDevice, "largest_tensor", property(lambda _: 2 * 10**6, lambda *_: None)):
    for dtype in ("float16", "float32"):
        peaks[dtype] = batchfit.find_max_batch(
            lambda size, dtype=dtype: tf.fill((size, 1000), tf.ones((), dtype)), state=()
        ).batch_size
print(json.dumps(peaks))
