"""Sizes a step that asks TensorFlow's pool for one block, and prints the MiB that the answer leaves free."""

import sys

import tensorflow as tf

import batchfit
from tools.rig import tensorflow_pool


def step(size):
    return tf.zeros((size, 1 << 17))


tensorflow_pool.take_in_one_piece()
result = batchfit.find_max_batch(step, state=(), mode=sys.argv[1])
block = step(result.batch_size)
print(256 - (tf.config.experimental.get_memory_info("CPU:0")["current"] >> 20))
