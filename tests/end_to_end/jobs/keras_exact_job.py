"""Keras recipes under a real cap, beside the same without it. Arguments: "xla" or "plain", the device, and jobs."""

import contextlib
import json
import os
import sys
import time

import keras
import numpy as np
from keras import layers

import batchfit
from batchfit.keras import BatchFit
from tools.processes import freeze_imports
from tools.rig import capping, tensorflow_pool

BACKEND, USES_XLA, DEVICE = keras.backend.backend(), sys.argv[1] == "xla", sys.argv[2]
# On a CPU, two of JAX's steps overlap. Its compiler draws on the same cap, and aborts if it finds no room.
SCALE = 2 if (BACKEND, DEVICE) == ("jax", "cpu") else 1
# After a crash under XLA, TensorFlow would free a model's variables twice.
crashed = []


@contextlib.contextmanager
def room_for(mebibytes):
    """So much more than is in use now, as if a neighbour had taken the rest."""
    if BACKEND == "torch" or (BACKEND, DEVICE) == ("jax", "cpu"):
        time.sleep(0.5)  # JAX lets go of a step's memory only after it has handed over the results
        capping.cap_torch(DEVICE, mebibytes)
        try:
            yield
        finally:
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


def many_rows():
    hidden = [layers.Dense(32, "tanh") for _ in range(16)]
    model = keras.Sequential([keras.Input((2048, 1)), *hidden, layers.GlobalAveragePooling1D(), layers.Dense(1)])
    x = np.random.default_rng(0).normal(size=(SCALE * 6 * 64, 2048, 1)).astype("float32")
    return compiled(model, "mse"), x, x[:, 0], SCALE * 64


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
            crashes = True
        else:
            crashes = False
        assert_same(weights_after(recipe, callback), own)
    return {"crashes as written": crashes, "recomputed": bool(callback.result.recomputed)}


class Neighbour(keras.callbacks.Callback):
    """It takes most of the memory during the third and fourth batch."""

    def on_train_batch_begin(self, batch, logs=None):
        if batch == 2:
            self.stay = contextlib.ExitStack()
            self.stay.enter_context(room_for(SCALE * 200))
        if batch == 4:
            self.stay.close()


def neighbour():
    callback = BatchFit(effective_batch_size="keep")
    assert_same(weights_after(many_rows, Neighbour(), callback), weights_after(many_rows))
    return {"first error": callback.recoveries[0].step}


def wide_outputs():
    """Each batch gives 8 MiB, and all of them 160."""
    model, x = keras.Sequential([keras.Input((1,)), layers.Dense(1 << 15)]), np.ones((1280, 1), "float32")
    model.jit_compile = USES_XLA
    row = model.predict(x[:64], 64, verbose=0)[0]
    try:
        with room_for(250):
            outputs = model.predict(x, 64, verbose=0, callbacks=[BatchFit()])
    except Exception as error:
        return {"note": error.__notes__[-1]}
    assert type(outputs) is np.ndarray
    np.testing.assert_array_equal(outputs[[0, 700, -1]], [row] * 3)
    return {"rows": len(outputs)}


def heavy_batch():
    """A trial that fails has a batch as large as the weights and their slots, which XLA frees."""
    model = compiled(keras.Sequential([keras.Input((256, 256)), layers.Dense(1024), layers.Dense(256)]), "mse")
    x, before = np.ones((2, 256, 256), "float32"), model.get_weights()
    with room_for(250):
        result = batchfit.find_max_batch(model, sample=(x, x), mode="power")
    assert_same(model.get_weights(), before)
    return {"errors": sum(not trial.fits for trial in result.trials)}


JOBS = {
    "u_net": lambda: from_the_start(u_net, SCALE * 380),
    "neighbour": neighbour,
    "wide_outputs": wide_outputs,
    "heavy_batch": heavy_batch,
}
if DEVICE == "cuda":
    capping.cap_card(BACKEND)
elif BACKEND == "tensorflow":
    tensorflow_pool.take_in_one_piece()
freeze_imports()
print("RESULT", json.dumps({name: JOBS[name]() for name in sys.argv[3:]}), flush=True)
os._exit(0)
