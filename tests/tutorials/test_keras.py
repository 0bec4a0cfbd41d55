"""Programs in the manner of Keras's guides, on TensorFlow. Their data is made up, and small."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from tests.tutorials.comparing import assert_is_the_summarys_run, grows, programs_in

RNG = np.random.default_rng(0)
IMAGES, LABELS = RNG.random((800, 6, 6, 1), "float32"), RNG.integers(3, size=800)
TOKENS = RNG.integers(1, 20, (800, 5)) * (np.arange(5) < RNG.integers(2, 6, (800, 1)))
ROWS = IMAGES.reshape(800, 36)
CROSS_ENTROPY = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def fitted(model, script, *data, callbacks=(), **arguments):
    model.fit(*data, epochs=3, verbose=0, callbacks=[*script.keras(), *callbacks], **arguments)
    return model


@grows
def with_a_convnet(script):
    stack = [layers.Conv2D(4, 3, activation="tanh"), layers.Flatten(), layers.Dropout(0.5), layers.Dense(3)]
    model = keras.Sequential([keras.Input((6, 6, 1)), *stack])
    model.compile(keras.optimizers.Adam(script.rate(1e-3)), CROSS_ENTROPY, metrics=["accuracy"])
    return fitted(model, script, IMAGES, LABELS, batch_size=script.size(4), validation_data=(IMAGES[:32], LABELS[:32]))


@grows
def with_class_weights_and_a_pipeline(script):
    model = keras.Sequential([layers.Dense(8, "tanh"), layers.Dense(3)])
    model.compile(keras.optimizers.SGD(script.rate(0.01), momentum=0.9), CROSS_ENTROPY)
    data = tf.data.Dataset.from_tensor_slices((ROWS, LABELS)).shuffle(64, seed=1).batch(script.size(4)).prefetch(1)
    return fitted(model, script, data, class_weight={0: 1.0, 1: 5.0, 2: 0.5}, shuffle=False)


@grows
def with_masked_text(script):
    inputs = keras.Input((None,), dtype="int32")
    model = keras.Model(inputs, layers.Dense(3)(layers.GRU(4)(layers.Embedding(20, 4, mask_zero=True)(inputs))))
    model.compile(keras.optimizers.RMSprop(script.rate(1e-3)), CROSS_ENTROPY)
    return fitted(model, script, TOKENS, LABELS, batch_size=script.size(4))


@grows
def with_several_inputs_and_outputs(script):
    inputs = {"row": keras.Input((36,)), "tokens": keras.Input((5,))}
    shared = layers.Dense(8, "tanh")(layers.concatenate(list(inputs.values())))
    model = keras.Model(inputs, {"label": layers.Dense(3)(shared), "mean": layers.Dense(1)(shared)})
    losses, weights = {"label": CROSS_ENTROPY, "mean": "mse"}, {"label": 1.0, "mean": 0.2}
    model.compile(keras.optimizers.Adam(script.rate(1e-3)), losses, weights)
    targets = {"label": LABELS, "mean": ROWS.mean(1)}
    return fitted(model, script, {"row": ROWS, "tokens": TOKENS / 20}, targets, batch_size=script.size(4))


def with_a_frozen_base_and_early_stopping(script):
    base = keras.Sequential([keras.Input((6, 6, 1)), layers.Conv2D(4, 3), layers.BatchNormalization()], trainable=False)
    model = keras.Sequential([layers.RandomFlip(), base, layers.GlobalAveragePooling2D(), layers.Dense(3)])
    model.compile(keras.optimizers.Adam(script.rate(1e-3)), CROSS_ENTROPY)
    stopping = keras.callbacks.EarlyStopping(patience=1, restore_best_weights=True)
    return fitted(model, script, IMAGES, LABELS, batch_size=script.size(32), validation_split=0.2, callbacks=[stopping])


def with_a_stateful_lstm(script):
    model = keras.Sequential([layers.LSTM(4, stateful=True), layers.Dense(1)])
    model.compile(keras.optimizers.Adam(script.rate(1e-2)), "mse")
    return fitted(model, script, ROWS.reshape(800, 3, 12), ROWS[:, 0], batch_size=script.size(4), shuffle=False)


class Autoencoder(keras.Model):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = layers.Dense(4), layers.Dense(36)
        self.seeds, self.tracker = keras.random.SeedGenerator(7), keras.metrics.Mean("loss")

    def train_step(self, rows):
        with tf.GradientTape() as tape:
            mean, log_variance = tf.split(self.encoder(rows), 2, 1)
            code = mean + tf.exp(log_variance / 2) * keras.random.normal(tf.shape(mean), seed=self.seeds)
            divergence = tf.reduce_sum(mean**2 + tf.exp(log_variance) - 1 - log_variance, 1) / 2
            loss = tf.reduce_mean(tf.reduce_sum((self.decoder(code) - rows) ** 2, 1) + divergence)
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        self.tracker.update_state(loss)
        return {"loss": self.tracker.result()}


@grows
def with_a_variational_autoencoder(script):
    (model := Autoencoder()).compile(keras.optimizers.Adam(script.rate(1e-3)))
    return fitted(model, script, ROWS, batch_size=script.size(4))


class Gan(keras.Model):
    def __init__(self, rate):
        super().__init__()
        self.maker = keras.Sequential([keras.Input((2,)), layers.Dense(36, "sigmoid")])
        self.critic = keras.Sequential([keras.Input((36,)), layers.Dense(1)])
        self.seeds = keras.random.SeedGenerator(7)
        self.optimizers = {"critic": keras.optimizers.Adam(rate), "maker": keras.optimizers.Adam(rate)}

    def train_step(self, real):
        losses = {}
        for name, sign in (("critic", 1), ("maker", -1)):
            with tf.GradientTape() as tape:
                made = self.maker(keras.random.normal((tf.shape(real)[0], 2), seed=self.seeds))
                scores = tf.concat([-self.critic(real), sign * self.critic(made)], 0)
                losses[f"{name}_loss"] = loss = tf.reduce_mean(tf.nn.softplus(scores))
            weights = getattr(self, name).trainable_weights
            self.optimizers[name].apply(tape.gradient(loss, weights), weights)
        return losses


@grows
def with_a_gan(script):
    (model := Gan(script.rate(3e-4))).compile()
    return fitted(model, script, ROWS, batch_size=script.size(4))


def with_a_loss_for_each_row_that_the_tape_sums(script):
    model = keras.Sequential([keras.Input((36,)), layers.Dense(8), layers.Dropout(0.5), layers.Dense(1)])
    model.compile(keras.optimizers.SGD(script.rate(1e-3)), keras.losses.MeanSquaredError(reduction=None))
    return fitted(model, script, ROWS, ROWS[:, :1], batch_size=script.size(4))


class Pairs(keras.losses.Loss):
    def call(self, _, both):
        left, right = keras.ops.split(both, 2, axis=1)
        logits = keras.ops.matmul(left, keras.ops.transpose(right))
        return keras.losses.sparse_categorical_crossentropy(keras.ops.arange(tf.shape(logits)[0]), logits, True)


def with_in_batch_negatives(script):
    model = keras.Sequential([keras.Input((36,)), layers.Dense(8)])
    model.compile(keras.optimizers.Adam(script.rate(1e-3)), Pairs())
    return fitted(model, script, ROWS, LABELS, batch_size=script.size(4))


@pytest.mark.parametrize("program", programs_in(globals()), ids=lambda program: program.__name__)
def test_a_program(program):
    def seeded(script):
        keras.utils.set_random_seed(0)
        return program(script)

    vars(seeded).update(vars(program))
    assert_is_the_summarys_run(seeded)
