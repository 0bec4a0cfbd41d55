"""Small models and data for the Keras tests, which run once on each backend."""

import keras
import numpy as np
import torch
from keras.src.backend.common.symbolic_scope import in_symbolic_scope

from batchfit.keras import BatchFit

ROWS = 200


class Gate(keras.layers.Layer):
    """Raises a stand-in error over `limit` rows (`val_limit` outside training, `area` values in all)."""

    def __init__(self, limit=10**9, val_limit=10**9, area=10**9, **kwargs):
        super().__init__(**kwargs)
        self.limits = (limit, val_limit, area)

    def compute_output_shape(self, shape):
        return shape

    def call(self, x, training=False):
        most = self.limits[0 if training else 1]
        if keras.backend.backend() == "tensorflow":
            import tensorflow as tf

            fits = (tf.shape(x)[0] <= most) & (tf.size(x) <= self.limits[2])
            with tf.control_dependencies([tf.Assert(fits, ["RESOURCE_EXHAUSTED"])]):
                return tf.identity(x)
        if in_symbolic_scope():
            return x
        if all(isinstance(each, int) for each in x.shape) and (x.shape[0] > most or np.prod(x.shape) > self.limits[2]):
            raise RuntimeError("RESOURCE_EXHAUSTED")
        return x


def arrays(rows=ROWS):
    rng = np.random.default_rng(0)
    return rng.normal(size=(rows, 4)).astype("float32"), rng.integers(3, size=rows)


def net(optimizer=None, gate=None, stateful=True, **compile_arguments):
    keras.utils.set_random_seed(0)
    torch.manual_seed(0)
    noisy = [keras.layers.BatchNormalization(), keras.layers.Dropout(0.3)] * stateful
    layers = [keras.Input((4,)), *[gate] * bool(gate), keras.layers.Dense(8), *noisy, keras.layers.Dense(3, "softmax")]
    model = keras.Sequential(layers)
    model.compile(optimizer or keras.optimizers.SGD(0.01), "sparse_categorical_crossentropy", **compile_arguments)
    return model


def sizer(size=40, **options):
    defaults = {"max_batch_size": size, "min_steps_per_epoch": 1, "warmup_steps": 0, "max_lr_factor": None}
    return BatchFit(**defaults | {"objective": "memory", "verbose": False} | options)


def rate(model):
    return float(keras.ops.convert_to_numpy(model.optimizer.learning_rate))


def assert_same_weights(first, second, **tolerance):
    for one, other in zip(first.get_weights(), second.get_weights(), strict=True):
        np.testing.assert_allclose(one, other, **{"rtol": 0, "atol": 0} | tolerance)


class Observer(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.events, self.rates = [], []

    def on_train_begin(self, logs=None):
        self.events.append(("begin", self.params["steps"]))

    def on_train_batch_begin(self, batch, logs=None):
        self.rates.append(rate(self.model))

    def on_train_batch_end(self, batch, logs=None):
        self.events.append(("train", batch))

    def on_test_batch_end(self, batch, logs=None):
        self.events.append(("test", batch))


class Batches(keras.utils.PyDataset):
    def __init__(self, x, y, batch_size):
        super().__init__()
        self.x, self.y, self.batch_size = x, y, batch_size

    def __len__(self):
        return -(-len(self.x) // self.batch_size)

    def __getitem__(self, index):
        if index >= len(self):
            raise IndexError(index)
        rows = slice(index * self.batch_size, (index + 1) * self.batch_size)
        return self.x[rows], self.y[rows]


class Precut(keras.utils.PyDataset):
    """Has a `batch_size` attribute that changes nothing."""

    def __init__(self, x, y, batch_size):
        super().__init__()
        self.batch_size, self.batches = batch_size, list(Batches(x, y, batch_size))

    def __len__(self):
        return len(self.batches)

    def __getitem__(self, index):
        return self.batches[index]
