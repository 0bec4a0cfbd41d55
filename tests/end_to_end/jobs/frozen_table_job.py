"""Sizes a head on a frozen table that is read with a sparse op, and prints the highest peak, in tables."""

import keras
import numpy as np
import tensorflow as tf

import batchfit
from tools.rig import tensorflow_pool

WORDS, WIDTH = 80_000, 1024


class Lookup(keras.layers.Layer):
    def build(self, shape):
        self.table = self.add_weight(shape=(WORDS, WIDTH), initializer="zeros", trainable=False)

    def call(self, tokens):
        return tf.nn.embedding_lookup(self.table.value, tokens)


tensorflow_pool.take_in_one_piece()
model = keras.Sequential([keras.Input((), dtype="int32"), Lookup(), keras.layers.Dense(1)])
model.compile("sgd", "mse")
result = batchfit.find_max_batch(model, (np.zeros(8, "int32"), np.zeros(8)), verbose=False)
print(max(trial.peak_bytes for trial in result.trials) / (4 * WORDS * WIDTH))
