import gc
import random

import keras
import numpy as np
import pytest
import tensorflow as tf

import batchfit
from tests.keras.models import Batches, Gate, Precut, arrays, assert_same_weights, net

X, Y = arrays()


@pytest.mark.parametrize("trained", [False, True])
def test_no_trace(trained):
    def run(search):
        keras.utils.clear_session()  # seeding alone leaves the global generator of older releases as it was
        model = net(keras.optimizers.Adagrad(0.1), Gate(50), metrics=["accuracy"])
        if trained:
            model.fit(X, Y, verbose=0)
        if search:
            result = batchfit.find_max_batch(model, (X, Y), val_data=(X, Y), mode="power", base_batch_size=8)
            assert (result.batch_size, result.val_batch_size, model.optimizer.built) == (32, 32, trained)
            assert "no rule is known for Adagrad" in str(result)
        metrics = model.get_metrics_result() if trained else None
        model.fit(X, Y, verbose=0)
        return model, (metrics, random.random(), keras.ops.convert_to_numpy(keras.random.uniform(())).item())

    (searched, after), (plain, expected) = run(True), run(False)
    assert_same_weights(searched, plain)
    assert after == expected


def test_an_unrelated_error_is_raised_after_the_state_is_put_back():
    class Fragile(Gate):
        def call(self, x, training=False):
            if x.shape[0] == 8 and training:
                raise ZeroDivisionError("unrelated")
            return x

    model = net(gate=Fragile(), run_eagerly=True)
    with pytest.raises(ZeroDivisionError, match="unrelated"):
        batchfit.find_max_batch(model, (X, Y), mode="power")
    assert_same_weights(model, net())


@pytest.mark.parametrize(
    "data", [(X.tolist(), Y.tolist()), Batches(X, Y, 8), tf.data.Dataset.from_tensor_slices((X, Y)).batch(8).repeat()]
)
def test_the_datas_length_caps_the_size(data):
    assert batchfit.find_max_batch(net(), data).batch_size == 200


def test_inference_from_a_sample_needs_no_compile():
    model = keras.Sequential([keras.Input((4,)), Gate(val_limit=300), keras.layers.Dense(1)])
    assert batchfit.find_max_batch(model, sample=X[:1], training=False, mode="power").batch_size == 256
    with pytest.raises(batchfit.BatchFitError, match="not compiled"):
        batchfit.find_max_batch(model, sample=(X, Y))


def test_memory_limit():
    model = keras.Sequential([keras.Input((64, 4)), keras.layers.Dense(1024, "tanh"), keras.layers.Dense(4)])
    model.compile("adam", "mse")
    result = batchfit.find_max_batch(model, sample=(np.ones((2, 64, 4)),) * 2, memory_limit="256 MiB")
    assert result.limited_by == "memory"
    assert 150 < result.batch_size < 1024  # a row's hidden layer is 256 KiB, and a step holds a few of those
    assert 200 << 20 < max(trial.peak_bytes for trial in result.trials if trial.fits) <= 256 << 20


def test_a_generator_is_refused_whole():
    batches = (each for each in Batches(X, Y, 100))
    with pytest.raises(batchfit.BatchFitError, match="would be lost"):
        batchfit.find_max_batch(net(), batches)
    assert len(list(batches)) == 2


@pytest.mark.parametrize("kind", [Batches, Precut])
def test_rebatch_a_py_dataset(kind):
    original = kind(X, Y, 7)
    resized = batchfit.rebatch(original, 64)
    assert [len(y) for _, y in resized] == [64, 64, 64, 8]
    assert (np.concatenate([x for x, _ in resized]) == X).all()
    assert len(original) == 29


def test_explain_names_the_layer_and_finds_nothing_wrong():
    layers = [keras.Input((64, 4)), keras.layers.Dense(512, "tanh", name="wide"), keras.layers.Dense(4)]
    model = keras.Sequential(layers)
    model.compile("adam", "mse")
    report = batchfit.explain(model, sample=(np.ones((2, 64, 4)),) * 2, batch_size=5000)
    assert report.weights_bytes == report.gradients_bytes == 4 * model.count_params()
    assert report.optimizer_bytes == pytest.approx(2 * report.weights_bytes, abs=16)
    assert report.largest[0].nbytes == 5000 * 64 * 512 * 4
    assert any("wide" in each.where for each in report.largest[:5])
    assert report.largest[0].nbytes < report.activations_bytes <= report.peak_bytes
    assert report.findings == ()


def test_no_optimizer_slot_of_a_trial_waits_for_the_garbage_collector():
    def variables():
        return sum(issubclass(type(each), keras.Variable | tf.Variable) for each in gc.get_objects())

    batchfit.find_max_batch(net("adam"), (X, Y), max_batch_size=2, verbose=False)  # Keras makes its globals
    model = net("adam")
    gc.collect()
    before = variables()
    gc.disable()
    try:
        batchfit.find_max_batch(model, (X, Y), max_batch_size=8, verbose=False)
        assert variables() == before
    finally:
        gc.enable()


def test_tensorflow_is_not_made_to_warn_about_retracing(caplog):
    fixed = tf.data.Dataset.from_tensor_slices((X, Y)).batch(10, drop_remainder=True)
    assert len(batchfit.find_max_batch(net(), fixed, mode="power", verbose=False).trials) > 5
    assert "retracing" not in caplog.text


def test_a_stateful_layer_has_its_batch_size_built_in():
    model = keras.Sequential([keras.Input(batch_shape=(32, 5, 3)), keras.layers.LSTM(1, stateful=True, name="memory")])
    model.compile("adam", "mse")
    (finding,) = batchfit.explain(model, (np.ones((128, 5, 3)), np.ones(128)), batch_size=32).findings
    assert finding.kind == "fixed_batch"
    assert finding.message.startswith("memory (LSTM)")


def test_a_loss_that_broadcasts_is_quadratic():
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    model.compile("adam", lambda true, predicted: keras.ops.mean((keras.ops.reshape(true, (-1,)) - predicted) ** 2))
    (finding,) = batchfit.explain(model, (X, X[:, 0]), batch_size=20_375).findings
    assert finding.kind == "quadratic"
    assert "[20375, 20375]" in finding.message


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"data": X}, r"no targets.*\(x, y\)"),
        ({"data": ["a", "b"]}, "no array in the data"),
        ({"sample": (X[:4], Y[:3])}, "different numbers of rows"),
    ],
)
def test_what_is_wrong_with_the_data_is_named(given, message):
    with pytest.raises(batchfit.InputError, match=message):
        batchfit.find_max_batch(net(), **given)


def test_sizes_that_take_turns_at_being_timed_are_compiled_once(monkeypatch):
    model, traced = net(keras.optimizers.Adam()), []  # under SGD the step is also run to see whether its loss is a sum
    step = model.train_step
    model.train_step = lambda *arguments: traced.append(arguments[-1][0].shape[0]) or step(*arguments)
    fixed = tf.data.Dataset.from_tensor_slices((X, Y)).batch(10, drop_remainder=True)
    monkeypatch.setattr("batchfit._search.throughput._PLAY_OFF_ROUNDS", 0)
    batchfit.find_max_batch(model, fixed, objective="throughput", max_batch_size=16, verbose=False)
    assert (max(map(traced.count, traced)) <= 2) is (keras.backend.backend() != "torch")  # torch runs it each time
