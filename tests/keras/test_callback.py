import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
import torch

import batchfit
from batchfit._data.data import from_arrays
from batchfit.keras import BatchFit
from tests.keras.models import Batches, Gate, Observer, Precut, arrays, assert_same_weights, net, sizer

pytestmark = pytest.mark.filterwarnings("ignore:`shuffle=True` was passed")
X, Y = arrays(210)


def slices():
    return tf.data.Dataset.from_tensor_slices((X, Y))


def loader(size):
    return torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y)), size, True)


#: For each input: the arguments of `fit` at a batch size.
INPUTS = {
    "arrays": lambda size: {"x": X, "y": Y, "batch_size": size, "validation_split": 0.25},
    "pandas": lambda size: {
        "x": pd.DataFrame(X),
        "y": pd.Series(Y),
        "batch_size": size,
        "class_weight": {0: 1, 1: 2, 2: 3},
    },
    "tensors": lambda size: {
        "x": keras.ops.array(X),
        "y": keras.ops.array(Y),
        "batch_size": size,
        "sample_weight": X[:, 0] ** 2,
        "validation_data": (X, Y, X[:, 1] ** 2),
    },
    "tf.data, shuffled": lambda size: {
        "x": slices().shuffle(99, seed=1).batch(size, drop_remainder=True).map(lambda x, y: (x * 2, y)).prefetch(1),
        "validation_data": slices().batch(size),
    },
    "tf.data, repeated": lambda size: {
        "x": slices().repeat().batch(size),
        "steps_per_epoch": 160 // size,
        "validation_data": slices().batch(size).repeat(),
        "validation_steps": 80 // size,
    },
    "tf.data, unknown length": lambda size: {"x": slices().filter(lambda x, y: y > 0).batch(size)},
    "PyDataset": lambda size: {"x": Batches(X, Y, size), "validation_data": Batches(X, Y, size)},
    "PyDataset, precut": lambda size: {"x": Precut(X, Y, size)},
    "DataLoader": lambda size: {"x": loader(size)},
    "generator": lambda size: {
        "x": (batch for batch in Batches(np.tile(X, (2, 1)), np.tile(Y, 2), size)),
        "steps_per_epoch": 200 // size,
    },
}


def fit_both_ways(make_model, inputs):
    """With the callback from a size of 10, and plainly at the 40 that it finds."""
    runs = []
    for size, rate, callbacks in ((10, 0.01, [sizer()]), (40, 0.04, [])):
        model, observer = make_model(keras.optimizers.SGD(rate, momentum=0.9)), Observer()
        history = model.fit(**inputs(size), epochs=2, verbose=0, callbacks=[observer, *callbacks])
        kerass_params = {name: value for name, value in history.params.items() if not name.startswith("batchfit/")}
        runs.append((model, observer.events, history.history, kerass_params))
    assert_same_weights(runs[0][0], runs[1][0])
    assert runs[0][1:] == runs[1][1:]


@pytest.mark.parametrize("inputs", INPUTS.values(), ids=INPUTS)
def test_every_input_trains_bit_for_bit_as_if_typed_in(inputs):
    fit_both_ways(lambda optimizer: net(optimizer, metrics=["accuracy"]), inputs)


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.inner = keras.Sequential([keras.layers.Dense(8), keras.layers.Dropout(0.3), keras.layers.Dense(1)])

    def call(self, inputs, training=False):
        return self.inner(inputs["a"] + inputs["b"], training=training)

    def train_step(self, *arguments):
        assert len(arguments[-1]) == 2  # as `fit` gives it, with no empty weights
        return super().train_step(*arguments)


def subclassed(optimizer):
    keras.utils.set_random_seed(0)
    model = Subclassed()
    model.compile(optimizer, "mse")
    return model


def two_headed(optimizer):
    keras.utils.set_random_seed(0)
    inputs = [keras.Input((4,)), keras.Input((4,))]
    heads = [keras.layers.Dense(1, dtype="mixed_float16", name=name) for name in "ab"]
    model = keras.Model(inputs, [head(each) for head, each in zip(heads, inputs, strict=True)])
    model.compile(keras.optimizers.LossScaleOptimizer(optimizer, initial_scale=8.0), ["mse", "mae"])
    return model


def test_a_subclassed_model_with_its_own_train_step_and_dict_inputs():
    fit_both_ways(subclassed, lambda size: {"x": {"a": X, "b": X}, "y": X[:, :1], "batch_size": size})


def test_a_functional_model_in_mixed_precision_with_list_inputs():
    fit_both_ways(two_headed, lambda size: {"x": [X, X], "y": [X[:, :1], X[:, 1:2]], "batch_size": size})


def test_steps_per_execution():
    fit_both_ways(lambda optimizer: net(optimizer, steps_per_execution=2), INPUTS["arrays"])


def test_jit_compile():
    fit_both_ways(lambda optimizer: net(optimizer, stateful=False, jit_compile=True), INPUTS["PyDataset, precut"])


def test_a_size_that_would_crash_is_rescued_and_validation_gets_its_own(capsys):
    model, callback = net(gate=Gate(64, val_limit=16)), sizer(None, margin=0, tolerance=0, verbose=True)
    model.fit(X, Y, batch_size=128, validation_data=(X, Y), callbacks=[callback], verbose=2)
    assert (callback.result.batch_size, callback.result.val_batch_size, callback.result.lr_factor) == (64, 16, 0.5)
    assert "4/4" in capsys.readouterr().out


def test_validation_that_fits_at_no_size_is_named_and_nothing_has_changed():
    model = net(gate=Gate(val_limit=0))
    with pytest.raises(batchfit.NothingFitsError, match="validation does not fit"):
        model.fit(X, Y, batch_size=8, validation_data=(X, Y), callbacks=[sizer()], verbose=0)
    assert_same_weights(model, net())
    assert model.optimizer.get_config()["learning_rate"] == pytest.approx(0.01)


@pytest.mark.parametrize(("own", "expected"), [(4, 13), (32, 32)])
@pytest.mark.parametrize("known_length", [True, False])
def test_a_small_data_set_keeps_its_updates_and_the_users_size(own, expected, known_length):
    callback = BatchFit(objective="memory")
    data = slices() if known_length else slices().filter(lambda x, y: True)
    net().fit(data.batch(own), callbacks=[callback], verbose=0)
    assert (callback.result.batch_size, callback.result.limited_by) == (expected, "min_steps_per_epoch")


def test_a_generators_rows_all_arrive_in_order_even_from_one_reused_buffer():
    def batches():
        buffer = np.empty((10, 4), "float32")
        for index, (x, y) in enumerate(Batches(X, Y, 10)):
            buffer[:] = x
            yield (buffer if index > 1 else x), y  # Keras itself keeps the first two

    model, typed = net(stateful=False), net(keras.optimizers.SGD(0.04), stateful=False)
    model.fit(batches(), callbacks=[sizer()], verbose=0)
    typed.fit(X, Y, batch_size=40, shuffle=False, verbose=0)
    assert_same_weights(model, typed, atol=1e-6)


class Padded(Batches):
    def __getitem__(self, index):
        lengths, y = super().__getitem__(index)
        return np.ones((len(y), max(lengths), 1), "float32"), y


LENGTHS = np.array([4] * 4 + [5] * 153 + [50] + [5] * 52)


def padded_pipeline():
    rows = tf.data.Dataset.from_tensor_slices((LENGTHS, Y)).map(lambda length, y: (tf.ones((length, 1)), y))
    return rows.padded_batch(4)


def sequence_model():
    layers = [keras.Input((None, 1)), Gate(area=1000), keras.layers.GlobalAveragePooling1D(), keras.layers.Dense(1)]
    model = keras.Sequential(layers)
    model.compile("adam", "mse")
    return model


@pytest.mark.parametrize("data", [padded_pipeline, lambda: Padded(LENGTHS, Y, 4)])
def test_the_size_holds_for_the_longest_rows(data):
    callback = sizer(None, margin=0)
    sequence_model().fit(data(), callbacks=[callback], verbose=0)
    assert callback.result.batch_size == 20


def test_a_sample_stands_for_the_worst_case():
    callback = sizer(None, margin=0, sample=(np.ones((1, 100, 1)), np.ones(1)))
    sequence_model().fit(padded_pipeline(), callbacks=[callback], verbose=0)
    assert callback.result.batch_size == 10


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (lambda: (batch for batch in Padded(1 + np.arange(210) // 4 % 2, Y, 4)), "its batches differ in shape"),
        (lambda: padded_pipeline().filter(lambda x, y: True), "cannot be redone from FilterDataset on"),
    ],
)
def test_what_cannot_be_resized_trains_as_it_is(data, reason):
    model, alone, callback = sequence_model(), sequence_model(), sizer()
    alone.set_weights(model.get_weights())
    model.fit(data(), callbacks=[callback], verbose=0)
    alone.fit(data(), verbose=0)
    assert callback.result.batch_size == 4
    assert_same_weights(model, alone)
    assert reason in str(callback.result)


def test_effective_batch_64_at_a_limit_of_20_makes_the_same_update():
    x, y = arrays(256)
    model, typed = net("adam", Gate(20), stateful=False), net("adam", Gate(), stateful=False)
    callback = sizer(None, effective_batch_size=64)
    model.fit(x, y, batch_size=64, shuffle=False, callbacks=[callback], verbose=0)
    typed.fit(x, y, batch_size=64, shuffle=False, verbose=0)
    assert (callback.result.batch_size, callback.result.accumulation_steps, callback.result.lr_factor) == (16, 4, 1)
    assert_same_weights(model, typed, atol=1e-6)


def test_a_callback_list_made_by_the_user():
    model = net()
    callbacks = keras.callbacks.CallbackList([sizer()], add_history=True, model=model)
    model.fit(X, Y, batch_size=10, callbacks=callbacks, verbose=0)
    assert int(model.optimizer.iterations.numpy()) == 6


def test_evaluate_ignores_the_callback():
    callback = sizer()
    net().evaluate(X, Y, callbacks=[callback], verbose=0)
    assert callback.result is None


def test_a_keras_that_is_not_understood_points_to_the_call(monkeypatch):
    monkeypatch.setattr("batchfit._trainers.keras.internals._FIT_LOCALS", ("renamed_iterator",))
    with pytest.warns(batchfit.BatchFitWarning, match=r"does not understand Keras.*find_max_batch"):
        net().fit(X, Y, callbacks=[sizer()], verbose=0)


def test_a_py_dataset_that_is_also_an_endless_iterator():
    class Flow(Batches):  # as ImageDataGenerator's are
        def __iter__(self):
            return self

        def __next__(self):
            pytest.fail("it was taken for a generator")

    (model := net()).fit(Flow(X, Y, 10), callbacks=[sizer()], verbose=0)
    assert int(model.optimizer.iterations.numpy()) == 6


def test_the_longest_text_in_an_object_array_is_found():
    texts = np.array(["a b"] * 50 + ["a b c d e"] + ["a"] * 9, object)
    assert from_arrays((texts, Y[:60]), "data").batch(1)[0].tolist() == ["a b c d e"]
