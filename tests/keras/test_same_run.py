"""A pipeline is resized only where the run stays the user's own. Otherwise it keeps its batches."""

import grain
import keras
import numpy as np
import pytest
import tensorflow as tf

import batchfit
from tests.keras.models import Batches, Gate, Observer, arrays, assert_same_weights, net, rate, sizer


class WholeBatches(Batches):
    def __len__(self):
        return len(self.x) // self.batch_size


class TrimmedEachEpoch(Batches):
    def __init__(self, x, y, batch_size):
        super().__init__(x, y, batch_size)
        self.all_rows = x
        self.on_epoch_end()

    def on_epoch_end(self):
        self.x = self.all_rows[: len(self.all_rows) // self.batch_size * self.batch_size]
        self.y = self.y[: len(self.x)]


class WithCursor(WholeBatches):
    cursor = 0

    def __getitem__(self, index):
        self.cursor = (self.cursor + 1) % len(self)
        return super().__getitem__(self.cursor)


def dropping(kind, x, y, size):
    if kind != "tf.data":
        return kind(x, y, size)
    return tf.data.Dataset.from_tensor_slices((x, y)).batch(size, drop_remainder=True)


def fit(model, data, callback, **arguments):
    observer = Observer()
    history = model.fit(data, callbacks=[callback, observer], shuffle=False, verbose=0, **arguments).history
    return history, sum(kind == "train" for kind, _ in observer.events)


def assert_keeps_its_own(model, data, size, steps, reason, **arguments):
    callback = sizer(250)
    assert fit(model, data, callback, **arguments)[1] == steps
    result = callback.result
    assert (result.batch_size, result.lr_factor, result.limited_by) == (size, 1, "own_batches")
    assert rate(model) == pytest.approx(0.01)
    assert len(lines := [note for note in result.notes if "your own batches are kept" in note]) == 1
    assert reason in lines[0]


@pytest.mark.parametrize(
    ("kind", "rows"),
    [
        (WholeBatches, 480),
        (WholeBatches, 128),
        (TrimmedEachEpoch, 480),
        (WithCursor, 480),
        ("tf.data", 128),
        ("tf.data", 500),
    ],
)
def test_validation_evaluates_the_rows_that_it_would_have(kind, rows):
    model, callback = net(stateful=False), sizer(250)
    validation = dropping(kind, *arrays(rows), 32)
    history, _ = fit(model, Batches(*arrays(1000), 32), callback, validation_data=validation)
    assert callback.result.batch_size == 250
    own_rows = (column[: rows // 32 * 32] for column in arrays(rows))
    assert history["val_loss"] == [pytest.approx(model.evaluate(*own_rows, verbose=0), rel=1e-5)]


def test_validation_that_must_shrink_goes_to_a_size_with_the_same_rows():
    model, callback, rows = net(gate=Gate(val_limit=30), stateful=False), sizer(20), arrays(480)
    history, _ = fit(model, Batches(*arrays(), 10), callback, validation_data=dropping("tf.data", *rows, 96))
    assert 480 % callback.result.val_batch_size == 0
    assert history["val_loss"] == [pytest.approx(model.evaluate(*rows, batch_size=20, verbose=0), rel=1e-5)]


class Pairs(keras.utils.PyDataset):
    """Anchors and positives: the first axis is not that of the rows."""

    def __len__(self):
        return 50

    def __getitem__(self, index):
        return np.full((2, 10, 4), index, "float32"), np.zeros((2, 10), "float32")


class Siamese(keras.Model):
    def __init__(self):
        super().__init__()
        self.embed = keras.layers.Dense(3)

    def call(self, pairs):
        distance = keras.ops.sum(self.embed(pairs[0]) - self.embed(pairs[1]), -1)
        return keras.ops.ones_like(pairs[:, :, 0]) * distance


@pytest.mark.parametrize("kind", ["PyDataset", "generator"])
def test_batches_whose_first_axis_is_not_their_rows(kind):
    model, pairs = Siamese(), Pairs()
    model.compile(keras.optimizers.SGD(0.01), "mae")
    data = pairs if kind == "PyDataset" else (pairs[index] for index in range(50))
    arguments = {"steps_per_epoch": 50} if kind == "generator" else {}
    assert_keeps_its_own(model, data, 2, 50, "first axis", **arguments)


class TwoStreams(keras.Model):
    def __init__(self):
        super().__init__()
        self.layer = keras.layers.Dense(1)

    def call(self, inputs):
        return self.layer(inputs[0]) + keras.ops.mean(self.layer(inputs[1]))


def test_zipped_streams_of_two_sizes():
    x, y = arrays(400)
    many, few = tf.data.Dataset.from_tensor_slices((x, y)).batch(40), tf.data.Dataset.from_tensor_slices(x).batch(4)
    data = tf.data.Dataset.zip(many, few).map(lambda first, second: ((first[0], second), first[1]))
    model = TwoStreams()
    model.compile(keras.optimizers.SGD(0.01), "mae")
    assert_keeps_its_own(model, data, 40, 10, "4 and 40")
    with pytest.raises(batchfit.InputError, match="cannot be resized"):
        batchfit.rebatch(data, 80)


def sequences():
    lengths = tf.data.Dataset.range(96).map(lambda index: 2 + index % 3 * 8)
    return lengths.map(lambda length: (tf.ones((length, 4)), 0))


def sequence_net(area=10**9):
    layers = [Gate(area=area), keras.layers.GlobalAveragePooling1D(), keras.layers.Dense(3, "softmax")]
    model = keras.Sequential([keras.Input((None, 4)), *layers])
    model.compile(keras.optimizers.SGD(0.01), "sparse_categorical_crossentropy")
    return model


class Buckets(keras.utils.PyDataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return np.ones((8, 2 + index % 3 * 8, 4), "float32"), np.zeros(8)


READY_MADE = {
    "by length": lambda: sequences().bucket_by_sequence_length(lambda x, _: tf.shape(x)[0], [5, 12], [8] * 3),
    "ignoring errors": lambda: sequences().padded_batch(8).ignore_errors(),
    "precomputed": Buckets,
}


@pytest.mark.filterwarnings("ignore:Your input ran out of data")
@pytest.mark.parametrize("kind", READY_MADE)
def test_ready_made_batches_are_tried_and_kept(kind):
    assert_keeps_its_own(sequence_net(), READY_MADE[kind](), 8, 12, "shape")
    with pytest.raises(batchfit.NothingFitsError, match="Your own batches of 8 do not fit"):
        batchfit.find_max_batch(sequence_net(area=8 * 17 * 4), READY_MADE[kind]())
    with pytest.raises(batchfit.InputError, match="cannot be resized"):
        batchfit.rebatch(READY_MADE[kind](), 16)


@pytest.mark.filterwarnings("ignore:Your input ran out of data")
@pytest.mark.parametrize("kind", READY_MADE)
def test_ready_made_batches_that_do_not_fit_are_split(kind):
    model, plain = sequence_net(area=8 * 17 * 4), sequence_net()
    plain.set_weights(model.get_weights())
    assert_keeps_its_own(model, READY_MADE[kind](), 4, 12, "shape")
    plain.fit(READY_MADE[kind](), shuffle=False, verbose=0)
    assert_same_weights(model, plain, atol=1e-6)


def test_a_grain_data_set_keeps_its_batches():
    data = grain.MapDataset.source(list(zip(*arrays(), strict=True))).batch(8)
    assert_keeps_its_own(net(), data, 8, 25, "ready-made batches")


def test_a_layout_of_labels_holds():
    labels = np.random.default_rng(0).permuted(np.tile(np.arange(3), (20, 1)), axis=1)[:, :2].repeat(4, axis=1)
    assert_keeps_its_own(net(), Batches(arrays(160)[0], labels.ravel(), 8), 8, 20, "4 rows for each of its labels")


class Gan(keras.Model):
    def __init__(self, fakes):
        super().__init__()
        self.generator, self.critic, self.fakes = keras.layers.Dense(4), keras.layers.Dense(1), fakes

    def call(self, real):
        fake = self.generator(keras.ops.ones((self.fakes, 2)))
        return self.critic(real) - keras.ops.mean(self.critic(fake))


def test_noise_drawn_for_a_constant_size():
    model = Gan(32)
    model.compile(keras.optimizers.SGD(0.01), "mae")
    assert_keeps_its_own(model, Batches(*arrays(640), 32), 32, 20, "32 rows whatever the batch has")


def test_a_step_that_fails_at_other_sizes():
    class Paired(keras.layers.Layer):
        def compute_output_shape(self, shape):
            return shape

        def call(self, x):
            return keras.ops.reshape(x, (20, 4))

    assert_keeps_its_own(net(gate=Paired()), Batches(*arrays(), 20), 20, 10, "the step fails at batch size 2")


def test_what_the_user_changes_between_epochs_reaches_training():
    class Recording(Batches):
        def __getitem__(self, index):
            served.append((self.stage, len(super().__getitem__(index)[0])))
            return super().__getitem__(index)

    served, data = [], Recording(*arrays(), 10)
    data.stage = "first"
    curriculum = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: setattr(data, "stage", "second"))
    net().fit(data, epochs=2, callbacks=[sizer(40), curriculum], verbose=0)
    assert served[-5:] == [("second", 40)] * 5
    assert data.batch_size == 10


def test_a_keras_2_model_is_named():
    legacy = type("Sequential", (), {"__module__": "tf_keras.src.engine.sequential"})()
    for use in (sizer().set_model, lambda model: batchfit.find_max_batch(model, arrays())):
        with pytest.raises(batchfit.InputError, match=r"tf_keras.*Keras 3"):
            use(legacy)
