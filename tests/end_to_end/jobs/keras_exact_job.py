"""Keras recipes under a real cap, beside the same ones without it. Arguments: "xla" or "plain", the device, and jobs."""

import contextlib
import json
import os
import sys

import keras
import numpy as np
from keras import layers

import batchfit
from batchfit.keras import BatchFit
from tests.end_to_end.jobs import capping
from tests.processes import freeze_imports
from tests.rig import tensorflow_pool

BACKEND, USES_XLA, DEVICE = keras.backend.backend(), sys.argv[1] == "xla", sys.argv[2]
# After a crash under XLA, TensorFlow would free a model's variables twice.
crashed = []


@contextlib.contextmanager
def room_for(mebibytes):
    """So much more than is in use now, as if a neighbour had taken the rest."""
    if BACKEND == "torch" or (BACKEND, DEVICE) == ("jax", "cpu"):
        capping.cap_torch(DEVICE, mebibytes)
        yield
        capping.lift_cap(DEVICE)
        return
    if BACKEND == "jax":
        import jax

        stats = jax.devices()[0].memory_stats()
        free = stats["bytes_limit"] - stats["bytes_in_use"]
    else:
        import tensorflow as tf

        pool = int(os.environ["TF_CPU_BFC_MEM_LIMIT_IN_MB"]) << 20
        free = pool - tf.config.experimental.get_memory_info("CPU:0")["current"]
    neighbour = [keras.ops.ones((1 << 20,), "float32") for _ in range(((free >> 20) - mebibytes) // 4)]
    yield
    del neighbour


def compiled(model, loss):
    model.compile(keras.optimizers.SGD(0.05, momentum=0.9), loss, jit_compile=USES_XLA)
    return model


def u_net():
    def block(x):
        for _ in range(6):
            x = layers.ReLU()(layers.BatchNormalization()(layers.Conv2D(8, 1, use_bias=False)(x)))
        return x

    top = block(inputs := keras.Input((128, 128, 1)))
    bottom = block(layers.AveragePooling2D(2)(top))
    joined = block(layers.Concatenate()([layers.Conv2DTranspose(8, 2, 2)(bottom), top]))
    x = np.random.default_rng(0).normal(size=(64, 128, 128, 1)).astype("float32")
    model = keras.Model(inputs, layers.Conv2D(1, 1, activation="sigmoid")(joined))
    return compiled(model, keras.losses.Dice()), x, (x > 0.5).astype("float32"), 32


def deep(length, depth):
    hidden = [layers.Dense(32, "tanh") for _ in range(depth)]
    return keras.Sequential([keras.Input((length, 1)), *hidden, layers.GlobalAveragePooling1D(), layers.Dense(1)])


def long_row():
    x = np.random.default_rng(0).normal(size=(2, 1 << 16, 1)).astype("float32")
    return compiled(deep(1 << 16, 48), "mse"), x, x[:, 0], 1


def many_rows():
    x = np.random.default_rng(0).normal(size=(8 * 64, 1024, 1)).astype("float32")
    return compiled(deep(1024, 32), "mse"), x, x[:, 0], 64


def weights_after(recipe, *callbacks):
    keras.utils.set_random_seed(0)
    model, x, y, size = recipe()
    crashed.append(model)
    data = tensorflow_pool.aligned(x), tensorflow_pool.aligned(y)
    model.fit(*data, batch_size=size, shuffle=False, verbose=0, callbacks=list(callbacks))
    return model.get_weights()


def assert_same(ours, own):
    for first, second in zip(ours, own, strict=True):
        np.testing.assert_allclose(first, second, rtol=1e-3, atol=1e-4)


def from_the_start(recipe, mebibytes):
    own, callback = weights_after(recipe), BatchFit(effective_batch_size="keep")
    with room_for(mebibytes):
        try:
            weights_after(recipe)
        except Exception as error:
            if not batchfit.is_oom(error):
                raise
        else:
            raise AssertionError("it fits as it is written")
        assert_same(weights_after(recipe, callback), own)
    return {"recomputed": bool(callback.result.recomputed), "recoveries": len(callback.recoveries)}


class Neighbour(keras.callbacks.Callback):
    """It takes most of the memory during the third and fourth batch."""

    def on_train_batch_begin(self, batch, logs=None):
        if batch == 2:
            self.stay = contextlib.ExitStack()
            self.stay.enter_context(room_for(200))
        if batch == 4:
            self.stay.close()


def neighbour():
    callback = BatchFit(effective_batch_size="keep")
    assert_same(weights_after(many_rows, Neighbour(), callback), weights_after(many_rows))
    return {"recomputed": bool(callback.result.recomputed), "recoveries": len(callback.recoveries)}


JOBS = {
    "u_net": lambda: from_the_start(u_net, int(os.environ.get("ROOM", 400))),
    "long_row": lambda: from_the_start(long_row, 250),
    "neighbour": neighbour,
}
if DEVICE == "cuda":
    capping.cap_card(BACKEND)
elif BACKEND == "tensorflow":
    tensorflow_pool.take_in_one_piece()
freeze_imports()
print("RESULT", json.dumps({name: JOBS[name]() for name in sys.argv[3:]}), flush=True)
os._exit(0)
