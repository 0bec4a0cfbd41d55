"""Keras, TensorFlow and JAX against their real allocators. Arguments: job, device, way (see `capping.py`)."""

import sys

import keras
import numpy as np
import pytest

import batchfit
from batchfit.keras import BatchFit
from tools.rig import tensorflow_pool
from tools.rig.capping import CLIFF, cap_card, cap_process, options_for, report, workspace_bytes

job, device, way = sys.argv[1:]
ON_CARD = device == "cuda"
WIDTH, LENGTH, ROWS = (512, 512, 3000) if ON_CARD else (512, 64, 1200)
OPTIONS = options_for(way)
#: XLA aborts if one of its small allocations is the one to fail, so no power of two may come near these caps.
JAX_FIT_CAP, JAX_STEP_CAP = 600, 450
X, Y = np.ones((ROWS, LENGTH, 2), "float32"), np.ones((ROWS, 1), "float32")
if ON_CARD:
    cap_card(keras.backend.backend())
elif keras.backend.backend() == "tensorflow":
    tensorflow_pool.take_in_one_piece()


class Workspace(keras.layers.Layer):
    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        rows = keras.ops.shape(x)[0]
        if not isinstance(rows, int):  # TensorFlow's graph leaves the batch axis open
            floats = keras.ops.cast(rows > CLIFF, "int64") * (workspace_bytes(way, CLIFF + 1) // 4)
        else:
            floats = workspace_bytes(way, rows) // 4
        return x + keras.ops.sum(keras.ops.zeros((floats + 1,)))


def net(width=WIDTH, jit_compile="auto"):
    hidden = [keras.layers.Dense(width, "tanh"), keras.layers.BatchNormalization(), keras.layers.Dense(width, "tanh")]
    if way == "cliff":
        hidden.append(Workspace())
    model = keras.Sequential(
        [keras.Input(X.shape[1:]), *hidden, keras.layers.GlobalAveragePooling1D(), keras.layers.Dense(1)]
    )
    model.compile("adam", "mse", jit_compile=jit_compile)
    return model


def cap():
    if not ON_CARD and keras.backend.backend() != "tensorflow":  # whose cap is set in the environment
        net().fit(X[:64], Y[:64], batch_size=16, verbose=0)
        cap_process(JAX_FIT_CAP if keras.backend.backend() == "jax" else 250)


def updates(history):
    assert np.isfinite(history.history["loss"]).all()
    return int(keras.ops.convert_to_numpy(history.model.optimizer.iterations))


def fit():
    cap()
    model, callback = net(jit_compile=True) if job == "xla" else net(), BatchFit(**OPTIONS)
    history = model.fit(X, Y, batch_size=ROWS, callbacks=[callback], verbose=0)
    assert updates(history) == callback.result.steps_per_epoch
    report(callback.result, trained=updates(history))


def call():
    model = net()
    result = batchfit.find_max_batch(model, (X, Y), **OPTIONS)
    report(result, trained=updates(model.fit(X, Y, batch_size=result.batch_size, verbose=0)))


def tuner():
    import keras_tuner

    from batchfit.keras_tuner import BatchFitHyperModel

    hypermodel = BatchFitHyperModel(lambda hp: net(hp.Choice("width", [256, 512, 768])), **OPTIONS)
    search = keras_tuner.GridSearch(hypermodel, "loss")
    search.search(X[:1000], Y[:1000], batch_size=1000, verbose=0)
    sizes = [trial.metrics.get_last_value("batch_size") for trial in search.oracle.trials.values()]
    assert 1000 > sizes[0] > max(sizes[1:])
    report(hypermodel.result, trained=sum(trial.status == "COMPLETED" for trial in search.oracle.trials.values()))


def gradient_tape():
    """A Conv-TasNet in small, under a hand-written loop."""
    import tensorflow as tf

    signal = keras.Input((2000, 1))
    hidden = keras.layers.Conv1D(64, 16, 8, padding="same", name="encoder")(signal)
    for depth in range(4):
        block = keras.layers.Conv1D(128, 1, activation="relu", name=f"block{depth}")(hidden)
        hidden = hidden + keras.layers.Conv1D(64, 3, padding="same")(keras.layers.LayerNormalization()(block))
    model = keras.Model(signal, keras.layers.Conv1DTranspose(1, 16, 8, padding="same")(hidden))
    optimizer, before = keras.optimizers.Adam(1e-3), model.get_weights()

    def step(size):
        clips = tf.random.normal((size, 2000, 1))
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(clips, training=True) - clips) ** 2)
        optimizer.apply_gradients(
            zip(tape.gradient(loss, model.trainable_weights), model.trainable_weights, strict=True)
        )
        return loss

    explained = batchfit.explain(step, state=[model, optimizer], batch_size=512)
    print(explained)
    assert explained.findings == ()
    assert explained.activations_bytes > 100 * explained.fixed_bytes
    assert "The cost is the activations kept for the backward pass" in str(explained)
    result = batchfit.find_max_batch(step, state=[model, optimizer], base_batch_size=8, **OPTIONS)
    assert all((one == other).all() for one, other in zip(before, model.get_weights(), strict=True))
    assert (
        0.4 * explained.max_batch(explained.budget_bytes)
        < result.max_fit
        < 1.1 * explained.max_batch(explained.budget_bytes)
    )
    assert batchfit.scale_learning_rate(optimizer, result) == (result.batch_size / 8) ** 0.5
    assert all(np.isfinite(step(result.batch_size)) for _ in range(3))
    report(result, trained=int(optimizer.iterations))


def records():
    """Two inputs and two outputs, from shuffled TFRecords that drop the remainder."""
    import tensorflow as tf

    with tf.io.TFRecordWriter("clips.tfrecord") as writer:
        for clip in np.random.default_rng(0).normal(size=(600, 2, 4000)).astype("float32"):
            writer.write(clip.tobytes())

    def parse(record):
        pair = tuple(tf.unstack(tf.reshape(tf.io.decode_raw(record, tf.float32), (2, 4000, 1))))
        return pair, pair

    def clips(size):
        return tf.data.TFRecordDataset("clips.tfrecord").map(parse).shuffle(99).batch(size, drop_remainder=True)

    def audio_model(built_in=None):
        inputs = [keras.Input((4000, 1), batch_size=built_in) for _ in range(2)]
        hidden = keras.layers.Conv1D(64, 9, padding="same", activation="relu", name="frames")(
            keras.layers.concatenate(inputs)
        )
        memory = keras.layers.GRU(4, stateful=bool(built_in), name="memory")(keras.layers.AveragePooling1D(500)(hidden))
        hidden = hidden * keras.layers.Dense(64)(memory)[:, None]
        model = keras.Model(inputs, [keras.layers.Dense(1)(hidden) for _ in range(2)])
        model.compile("adam", ["mse", "mse"])
        return model

    with pytest.raises(batchfit.BatchFitError, match=r"memory \(GRU\).* has the batch size 8 built in") as raised:
        batchfit.find_max_batch(audio_model(8), sample=next(iter(clips(8))))
    assert [each.kind for each in raised.value.report.findings] == ["fixed_batch"]
    audio_model(8).fit(clips(8).take(3), callbacks=[own := BatchFit()], shuffle=False, verbose=0)
    assert (own.result.batch_size, own.result.limited_by) == (8, "own_batches")
    model, callback = audio_model(), BatchFit(**OPTIONS)
    explained = batchfit.explain(model, clips(128), batch_size=128)
    print(explained)
    assert explained.peak_bytes > explained.budget_bytes
    assert any("frames" in each.where and each.shape == (128, 4000, 64) for each in explained.largest)
    history = model.fit(clips(128), callbacks=[callback], shuffle=False, verbose=0)
    assert updates(history) == 600 // callback.result.batch_size
    report(callback.result, trained=updates(history))


def jax_step():
    import jax
    import jax.numpy as jnp

    @jax.jit
    def update(weights, x):
        gradients = jax.grad(lambda each: jnp.mean(jnp.tanh(jnp.tanh(x @ each[0]) @ each[1]) ** 2))(weights)
        return jax.tree.map(lambda weight, gradient: weight - 0.1 * gradient, weights, gradients)

    state = {"weights": [jnp.full((2, WIDTH), 0.01), jnp.full((WIDTH, WIDTH), 0.01)], "updates": 0}

    def step(size):
        state["weights"] = update(state["weights"], jnp.ones((size, LENGTH, 2)))
        state["updates"] += 1

    jax.block_until_ready(update(state["weights"], jnp.ones((5, LENGTH, 2))))
    if not ON_CARD:
        cap_process(JAX_STEP_CAP)
    result = batchfit.find_max_batch(step, state=[state], **OPTIONS)
    assert (state["weights"][1] == 0.01).all()
    for _ in range(3):
        step(result.batch_size)
    assert (state["weights"][1] < 0.01).all()
    report(result, trained=state["updates"])


{"xla": fit, **globals()}[job]()
