"""Keras runs that meet the real allocator after the search. Arguments: job, and "xla" or "plain"."""

import json
import sys

import keras
import numpy as np

from batchfit.keras import BatchFit
from tools.processes import freeze_imports
from tools.rig import tensorflow_pool
from tools.rig.capping import cap_process

freeze_imports()
job, uses_xla = sys.argv[1], sys.argv[2] == "xla"
ON_TENSORFLOW = keras.backend.backend() == "tensorflow"
if ON_TENSORFLOW:
    tensorflow_pool.take_in_one_piece()


def model():
    keras.utils.set_random_seed(0)
    hidden = [keras.layers.Dense(256, "tanh") for _ in range(3)]
    made = keras.Sequential(
        [keras.Input((None, 1)), *hidden, keras.layers.GlobalAveragePooling1D(), keras.layers.Dense(1)]
    )
    made.compile(keras.optimizers.SGD(0.01), "mse", metrics=["mae"], jit_compile=uses_xla)
    return made


def rows(count, length, seed=0):
    """A row is the same all along, so that its length changes the memory and not the result."""
    x = np.random.default_rng(seed).normal(size=(count, 1, 1)).astype("float32")
    return tensorflow_pool.aligned(x.repeat(length, 1)), tensorflow_pool.aligned(x[:, 0])


class Lengthening(keras.utils.PyDataset):
    """Two batches of 256 rows, whose length changes for the second epoch."""

    def __init__(self, late_length):
        super().__init__()
        self.late_length, self.is_late = late_length, False

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return rows(256, self.late_length if self.is_late else 64 + index, index)


def fit(trained, data, *callbacks):
    lengthen = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: setattr(data, "is_late", True))
    return trained.fit(data, epochs=2, shuffle=False, verbose=0, callbacks=[*callbacks, lengthen]).history


def cap():
    if not ON_TENSORFLOW:
        cap_process(300)


callback = BatchFit()
if job == "fit":
    expected = fit(plain := model(), Lengthening(2))
    cap()
    history = fit(trained := model(), Lengthening(512), callback)
    np.testing.assert_allclose(list(history.values()), list(expected.values()), rtol=1e-4)
    for weight, other in zip(trained.get_weights(), plain.get_weights(), strict=True):
        np.testing.assert_allclose(weight, other, atol=1e-6)
elif job == "buckets":
    import tensorflow as tf

    sequences = tf.data.Dataset.range(512).map(lambda row: (tf.ones((8 + 504 * (row % 2), 1)), [1.0]))
    buckets = sequences.bucket_by_sequence_length(lambda x, _: tf.shape(x)[0], [100], [256, 256])
    (trained := model()).fit(buckets, verbose=0, callbacks=[callback])
    assert (int(trained.optimizer.iterations), callback.result.effective_batch_size, callback.result.lr_factor) == (
        2,
        256,
        1,
    )
else:
    (x, y), tested = rows(300, 512), model()
    expected = [tested.evaluate(x[:, :2], y, 256, verbose=0), tested.predict(x[:, :2], 256, verbose=0)]
    cap()
    arguments = {"batch_size": 256, "verbose": 0, "callbacks": [callback]}
    np.testing.assert_allclose(tested.evaluate(x, y, **arguments), expected[0], rtol=1e-4)
    np.testing.assert_allclose(tested.predict(x, **arguments), expected[1], atol=1e-5)
print("RESULT", json.dumps({"recoveries": len(callback.recoveries)}))
