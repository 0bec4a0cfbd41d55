"""A fit that is healthy without the callback is healthy with it, under the default options."""

import types

import keras
import pytest

import batchfit
from batchfit._backends import private_names
from batchfit._search import sizing
from batchfit.keras import BatchFit
from tests.healthy.configurations import KINDS
from tests.keras.models import arrays, assert_same_weights, net

BACKEND = keras.backend.backend()
X, Y = arrays(800)


def fitted(make, *callbacks, data=(X, Y), **arguments):
    keras.utils.set_random_seed(0)
    model = make()
    model.fit(*data, **{"batch_size": 4, "epochs": 3} | arguments, verbose=0, callbacks=list(callbacks))
    return model


def planned(make, **options):
    """A fit that could bear a batch of 8, and is stopped at its first batch."""
    stop = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_, **__: setattr(stop.model, "stop_training", True)
    )
    fitted(make, callback := BatchFit(**options), stop)
    return callback.result


def summing():
    model = keras.Sequential(
        [keras.Input((4,)), keras.layers.Dense(8), keras.layers.Dropout(0.1), keras.layers.Dense(1)]
    )
    model.compile(keras.optimizers.SGD(0.01), keras.losses.MeanSquaredError("sum"))
    return model


def test_a_summed_loss_keeps_its_recipe_and_is_never_scaled_twice():
    assert "your size of 4 stays because the loss is a sum over the rows" in str(planned(summing))
    result = planned(summing, objective="memory", max_batch_size=16)
    assert (result.batch_size, result.lr_factor) == (16, 1)


def test_a_callback_that_assigns_the_rate_keeps_the_recipe():
    class Late(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            self.model.stop_training = True
            if epoch == 2:
                self.model.optimizer.learning_rate = 0.001

    fitted(lambda: net(stateful=False), callback := BatchFit(), Late())
    assert "your size of 4 stays because your code assigns the learning rate" in str(callback.result)


def test_a_ceiling_is_only_a_ceiling():
    assert planned(lambda: net(stateful=False), max_batch_size=2048).batch_size == 8


def test_a_fit_goes_on_as_written_with_the_rows_that_were_drawn(monkeypatch):
    def data():
        return [((X[start : start + 4], Y[start : start + 4]) for start in range(0, 80, 4))]

    monkeypatch.setattr(sizing, "_fast_enough", lambda *_: {}["a slip"])
    settings = {"batch_size": None, "epochs": 1, "shuffle": False}
    with pytest.warns(batchfit.BatchFitWarning, match="KeyError: 'a slip'.*goes on as you wrote it"):
        ours = fitted(net, callback := BatchFit(), data=data(), **settings)
    assert callback.result is None
    assert_same_weights(ours, fitted(net, data=data(), **settings))


def test_a_private_name_that_has_moved(monkeypatch):
    monkeypatch.setitem(private_names.NAMES["keras"], "keras:Optimizer", "_rate_now")
    with pytest.warns(batchfit.BatchFitWarning, match=r"relies on keras.Optimizer._rate_now"):
        assert planned(net) is None


class Unbuilt(keras.Model):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.dense, self.head = kind, keras.layers.Dense(4), keras.layers.Dense(1)
        self.gru = keras.layers.GRU(4, stateful=True) if kind == "stateful" else None

    def call(self, x, training=False):
        if self.gru:
            x = self.gru(x[:, None])
        elif self.kind == "reshaping":
            x = keras.ops.reshape(x, (4, -1))
        return self.head(self.dense(x) if training or self.kind != "only in training" else x)


# On the other backends Keras cannot itself fit the last two.
@pytest.mark.parametrize("kind", ["reshaping", *["stateful", "only in training"] * (BACKEND == "tensorflow")])
def test_a_model_that_is_not_built_yet(kind):
    def make():
        (model := Unbuilt(kind)).compile("sgd", "mse")
        return model

    short = {"data": (X[:40], Y[:40]), "epochs": 1}
    assert_same_weights(fitted(make, callback := BatchFit(), **short), fitted(make, **short))
    assert callback.result.batch_size == 4


def test_state_that_is_not_saved_stops_the_fit():
    def make(hidden):
        def centred(x):
            hidden.mean = 0.9 * hidden.mean + 0.1
            return x - hidden.mean

        model = keras.Sequential(
            [keras.Input((4,)), keras.layers.Lambda(centred, (4,), name="centre"), keras.layers.Dense(1)]
        )
        model.compile("sgd", "mse", run_eagerly=True)
        return model

    short = {"data": (X[:8], Y[:8]), "epochs": 1}
    with pytest.raises(batchfit.BatchFitError, match=r"centre \(Lambda\) gives another result"):
        fitted(lambda: make(types.SimpleNamespace(mean=0)), BatchFit(), **short)
    ours = fitted(lambda: make(hidden), BatchFit(state=[hidden := types.SimpleNamespace(mean=0)]), **short)
    assert_same_weights(ours, fitted(lambda: make(types.SimpleNamespace(mean=0)), **short))


@pytest.mark.parametrize("kind", KINDS)
def test_settings_whose_keys_are_attributes(kind):
    config = kind(scale=2.0)

    class Scaled(keras.Layer):
        def call(self, x):
            return x * config.scale

    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4), Scaled()])
    model.compile("sgd", "mse")
    reader = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: config.scale)
    x, callback = keras.ops.ones((32, 4)), BatchFit(max_batch_size=8, effective_batch_size="keep")
    model.fit(x, x, 16, verbose=0, callbacks=[reader, callback])
    assert (callback.result.accumulation_steps, config) == (2, {"scale": 2.0})
