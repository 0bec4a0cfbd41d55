"""Keras models whose train step is, or calls, a `tf.function` of their own."""

import keras
import pytest
import tensorflow as tf

import batchfit
from tests.keras.models import Gate, arrays, assert_same_weights, sizer
from tests.keras.test_recovery import AREA, fit, sequences

pytestmark = pytest.mark.filterwarnings("ignore::batchfit.BatchFitWarning")
X = arrays(240)[0]
Y = X[:, :1]


class Undecorated(keras.Sequential):
    def train_step(self, batch):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(self(batch[0], training=True) - batch[1]))
        self.update(tape.gradient(loss, self.trainable_weights))
        return {"loss": loss}

    def update(self, gradients):
        self.optimizer.apply(gradients, self.trainable_weights)


class DecoratedStep(Undecorated):
    train_step = tf.function(Undecorated.train_step)


class DecoratedUpdate(Undecorated):
    update = tf.function(Undecorated.update)


def made(kind, rows=10**9, **optimizer):
    keras.utils.set_random_seed(0)
    model = kind([keras.Input(X.shape[1:]), Gate(rows), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(**{"learning_rate": 0.01, "momentum": 0.9} | optimizer))
    return model


def train(model, size, *callbacks):
    model.fit(X, Y, batch_size=size, epochs=2, shuffle=False, verbose=0, callbacks=list(callbacks))
    return model


@pytest.mark.parametrize("kind", [DecoratedStep, DecoratedUpdate])
def test_the_run_trains_with_its_own_slots_and_the_scaled_schedule(kind):
    def schedule(rate, steps):
        return keras.optimizers.schedules.PolynomialDecay(rate, steps, 0.0)

    sized = train(made(kind, learning_rate=schedule(0.01, 48)), 10, sizer(20))
    typed_in = train(made(kind, learning_rate=schedule(0.02, 24)), 20)
    assert_same_weights(sized, typed_in, atol=1e-6)


def test_a_decorated_step_is_recomputed_though_it_has_a_trace():
    sized = train(made(DecoratedStep), 20, callback := sizer(10, effective_batch_size="keep"))
    assert callback.result.recomputed
    assert_same_weights(sized, train(made(Undecorated), 20), atol=1e-6)


def test_the_call_leaves_a_model_that_trains():
    model = made(DecoratedStep)
    batchfit.find_max_batch(model, (X, Y), max_batch_size=20, verbose=False)
    assert_same_weights(train(model, 10), train(made(DecoratedStep), 10))


def test_a_decorated_step_outlives_an_error_with_its_own_updates():
    model, plain = (sequences(area=area, kind=DecoratedStep, metrics=()) for area in (AREA, 10**9))
    with pytest.warns(batchfit.BatchFitWarning, match="recomputed, which made the same update"):
        fit(model, sizer(18))
    fit(plain)
    assert_same_weights(model, plain, atol=1e-6)
