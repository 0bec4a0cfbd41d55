"""Keras fits in which something arrives in TensorFlow's pool after the search. Prints the size that trained."""

import sys

import keras
import numpy as np

import batchfit
from batchfit.keras import BatchFit
from tools.rig import tensorflow_pool


def wide_model(inputs, width):
    model = keras.Sequential([keras.Input((inputs,)), keras.layers.Dense(width), keras.layers.Dense(1)])
    model.compile("adam", "mse")
    return model


def rows(count, width):
    return np.ones((count, width), "float32"), np.ones((count, 1), "float32")


def optimizer_state():
    callback = BatchFit()
    wide_model(8, 20_000).fit(
        *rows(30_000, 8), batch_size=27_000, validation_split=0.1, callbacks=[callback], verbose=0
    )
    return callback.result


def validation_arrays():
    callback = BatchFit()
    model = wide_model(128, 4000)
    model.fit(
        *rows(16_000, 128), batch_size=16_000, validation_data=rows(140_000, 128), callbacks=[callback], verbose=0
    )
    return callback.result


def training_arrays():
    model, data = wide_model(128, 4000), rows(140_000, 128)
    result = batchfit.find_max_batch(model, data)
    model.fit(*data, batch_size=result.batch_size, verbose=0)
    return result


tensorflow_pool.take_in_one_piece()
result = globals()[sys.argv[1]]()
print(result.limited_by, result.batch_size)
