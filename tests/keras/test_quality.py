"""The default size follows the run, and "keep" keeps its recipe."""

import keras
import pytest

from batchfit.keras import BatchFit
from tests.keras.models import Gate, arrays, assert_same_weights, net


class OneBatch(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        raise StopAsyncIteration


def sized(model, *callbacks, x=None, **arguments):
    callback, data = BatchFit(verbose=False), arrays(24_000) if x is None else [x]
    size = {"batch_size": 8} if x is None else {}
    with pytest.raises(StopAsyncIteration):
        model.fit(*data, callbacks=[callback, *callbacks, OneBatch()], verbose=0, **size | {"epochs": 9} | arguments)
    return callback.result


def stopper(**arguments):
    return keras.callbacks.EarlyStopping("loss", **arguments)


@pytest.mark.parametrize(
    ("callbacks", "arguments", "size"),
    [
        ([], {}, 72),
        ([stopper(patience=3)], {"epochs": 1000}, 48),
        ([stopper(start_from_epoch=3), keras.callbacks.ReduceLROnPlateau(patience=0)], {"epochs": 1000}, 48),
        ([], {"steps_per_epoch": 300}, 24),
        ([], {"initial_epoch": 8}, 24),
    ],
)
def test_the_size_follows_the_run(callbacks, arguments, size):
    result = sized(net("adam", stateful=False), *callbacks, **arguments)
    assert (result.batch_size, result.limited_by) == (size, "quality")


def test_a_generator_counts_once():
    x, y = arrays(8)
    assert sized(net("adam", stateful=False), x=((x, y) for _ in range(3000))).batch_size == 24


def test_moving_averages_get_the_updates_to_settle():
    result = sized(net(keras.optimizers.Adam(use_ema=True, ema_momentum=0.998), stateful=False))
    assert (result.batch_size, "the EMA of Adam needs 5,000 steps" in result.notes[0]) == (40, True)
    result = sized(net("adam"), steps_per_epoch=250)
    assert (result.batch_size, "(BatchNormalization) needs 1,000 steps" in result.notes[0]) == (16, True)


@pytest.mark.parametrize(("optimizer", "factor"), [("lamb", 3), ("lion", 3), ("adafactor", 3), ("adagrad", 1)])
def test_it_grows_only_where_the_optimizer_has_a_rule(optimizer, factor):
    result = sized(net(optimizer, stateful=False))
    assert (result.batch_size, result.lr_factor) == (8 * factor**2, factor)


def test_keep_is_the_users_run_bit_for_bit_even_with_no_room_to_spare():
    def run(model, *callbacks):
        x, y = arrays()
        keras.utils.set_random_seed(0)
        history = model.fit(x, y, 30, 2, verbose=0, callbacks=callbacks, validation_split=0.25).history
        return history, model.optimizer.get_config()

    def model(limit):
        return net(
            keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.01, 10), name="adam"), Gate(limit, limit)
        )

    kept, own = model(30), model(99)
    assert run(kept, BatchFit(effective_batch_size="keep")) == run(own)
    assert_same_weights(kept, own)


@pytest.mark.parametrize(("size", "accumulation", "limit", "sizes"), [(40, None, 25, (20, 2)), (10, 4, 99, (10, 4))])
def test_keep_makes_the_same_updates_in_each_fit(size, accumulation, limit, sizes):
    model, own = (
        net(keras.optimizers.Adam(gradient_accumulation_steps=accumulation), Gate(each), stateful=False)
        for each in (limit, 99)
    )
    for _ in range(2):
        callback = BatchFit(effective_batch_size="keep")
        model.fit(*arrays(), size, shuffle=False, callbacks=[callback], verbose=0)
        own.fit(*arrays(), size, shuffle=False, verbose=0)
        assert (callback.result.batch_size, callback.result.accumulation_steps, callback.result.lr_factor) == (
            *sizes,
            1,
        )
    assert_same_weights(model, own, atol=1e-5)


def test_a_second_fit_does_not_blame_an_option_that_was_not_passed():
    model, callback = net(gate=Gate(25), stateful=False), BatchFit(effective_batch_size=40)
    for _ in range(2):
        model.fit(*arrays(), batch_size=10, callbacks=[callback], verbose=0)
    assert (callback.result.batch_size, callback.result.limited_by) == (20, "memory")
