import keras
import numpy as np
import pytest

from batchfit.keras import BatchFit

X = np.random.default_rng(0).random((640, 4), "float32")


def make(rate=0.01):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(8, "relu"), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(rate), "mse")
    return model


def fit(model):
    callback = BatchFit(objective="memory")
    history = model.fit(X, X.sum(1), 10, validation_data=(X, X.sum(1)), callbacks=[callback], verbose=0)
    return callback.result, history


def test_a_new_model_runs_one_trial_and_fits_in_a_loop_run_none():
    fit(make())
    model = make(0.02)
    results = [fit(model)[0] for _ in range(3)]
    assert [(result.batch_size, len(result.trials)) for result in results] == [(40, 1), (40, 0), (40, 0)]
    assert (int(model.optimizer.iterations), float(model.optimizer.learning_rate)) == (48, pytest.approx(0.08))


def test_the_history_has_what_ran():
    params = fit(make())[1].params
    names = ("batch_size", "accumulation_steps", "effective_batch_size", "learning_rate")
    assert [params[f"batchfit/{name}"] for name in names] == [40, 1, 40, pytest.approx(0.04)]


def test_a_model_that_was_compiled_with_another_loss_is_tried_again():
    def for_ten_rows(y, scores):
        return keras.ops.mean(keras.ops.square(keras.ops.reshape(y, (10,)) - keras.ops.reshape(scores, (10,))))

    fit(model := make())
    model.compile(keras.optimizers.SGD(0.01), for_ten_rows)
    result, _ = fit(model)
    assert (result.batch_size, result.limited_by) == (10, "own_batches")


class Tiled(keras.Layer):
    def __init__(self):
        super().__init__()
        self.sizes, self.inner = {"copies": 1}, keras.layers.Dense(4)

    def call(self, x):
        return self.inner(keras.ops.tile(x, (1, self.sizes["copies"]))[:, :4])


def test_a_second_fit_runs_a_trial_once_a_setting_of_a_layer_has_changed():
    copies = 1
    by_closure = keras.layers.Lambda(lambda x: keras.ops.tile(x, (1, copies))[:, :4], output_shape=(4,))
    model = keras.Sequential([keras.Input((4,)), tiled := Tiled(), by_closure, keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    results = [fit(model)[0] for _ in range(2)]
    copies = 2
    results.append(fit(model)[0])
    tiled.sizes["copies"] = 2
    results.append(fit(model)[0])
    assert [bool(result.trials) for result in results] == [True, False, True, True]
