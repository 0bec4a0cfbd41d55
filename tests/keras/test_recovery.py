"""Memory runs out after the search, and the run is still the undisturbed one."""

import keras
import numpy as np
import pytest

import batchfit
from batchfit.keras import BatchFit
from tests.keras.models import Gate, arrays, assert_same_weights, net, sizer

pytestmark = pytest.mark.filterwarnings("ignore::batchfit.BatchFitWarning")
BACKEND = keras.backend.backend()


def sequences(reduction="sum_over_batch_size", area=10**9, kind=keras.Sequential, metrics=("mae",), **arguments):
    keras.utils.set_random_seed(0)
    layers = keras.layers
    body = [layers.Embedding(9, 4), Gate(area=area), layers.Dense(4, "tanh"), layers.GlobalAveragePooling1D()]
    model = kind([keras.Input((None,), dtype="int32"), *body, layers.Dense(1)])
    optimizer = keras.optimizers.SGD(0.01, momentum=0.9, global_clipnorm=1.0, **arguments.pop("optimizer", {}))
    model.compile(optimizer, keras.losses.MeanSquaredError(reduction), metrics=list(metrics) or None, **arguments)
    return model


class Lengthening(keras.utils.PyDataset):
    """Its rows are three times as long from the second epoch on, which no search can see."""

    def __init__(self):
        super().__init__()
        self.is_late = False

    def __len__(self):
        return 3

    def __getitem__(self, index):
        rng, length = np.random.default_rng(index), (2 + index % 2) * (3 if self.is_late else 1)
        return rng.integers(9, size=(18, length), dtype="int32"), rng.normal(size=(18, 1)).astype("float32")


def fit(model, *callbacks):
    data = Lengthening()
    lengthen = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: setattr(data, "is_late", True))
    return model.fit(data, epochs=2, shuffle=False, verbose=0, callbacks=[*callbacks, lengthen]).history


AREA = 18 * 3 * 4


def assert_same_logs(first, second):
    assert first.keys() == second.keys()
    np.testing.assert_allclose(list(first.values()), list(second.values()), rtol=1e-5)


@pytest.mark.parametrize(
    ("reduction", "optimizer"),
    [("sum_over_batch_size", {}), ("sum", {}), ("sum_over_batch_size", {"gradient_accumulation_steps": 2})],
)
def test_parts_make_the_whole_batchs_update_and_logs(reduction, optimizer):
    model, plain = sequences(reduction, AREA, optimizer=optimizer), sequences(reduction, optimizer=optimizer)
    with pytest.warns(batchfit.BatchFitWarning, match="At training step 3 a batch of 18 rows .* made one update"):
        history = fit(model, callback := sizer(18))
    assert_same_logs(history, fit(plain))
    assert_same_weights(model, plain, atol=1e-6)
    assert int(model.optimizer.iterations) == int(plain.optimizer.iterations)
    assert callback.recoveries[0] == batchfit.Recovery(3, 18, 2)
    assert "apply" not in vars(model.optimizer)


def test_loss_scaling():
    def scaled(area):
        model = sequences(area=area)
        model.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.01), dynamic_growth_steps=2), "mse")
        return model

    fit(model := scaled(AREA), sizer(18))
    fit(plain := scaled(10**9))
    assert_same_weights(model, plain, atol=1e-6)
    assert float(model.optimizer.dynamic_scale) == float(plain.optimizer.dynamic_scale)


class TwoUpdates(keras.Sequential):
    def train_step(self, *arguments):
        returned = super().train_step(*arguments)
        return super().train_step(*((returned[1], arguments[1]) if BACKEND == "jax" else arguments))


def test_a_step_with_several_updates_keeps_their_number():
    with pytest.warns(batchfit.BatchFitWarning, match="recomputed, which made the same update"):
        fit(model := sequences(area=AREA, kind=TwoUpdates), sizer(18))
    fit(plain := sequences(kind=TwoUpdates))
    assert_same_weights(model, plain, atol=1e-6)
    assert int(model.optimizer.iterations) == 2 * 6


def test_recover_false_raises():
    with pytest.raises(Exception, match="RESOURCE_EXHAUSTED"):
        fit(sequences(area=AREA), sizer(18, recover=False))


@pytest.mark.parametrize("reduction", ["sum_over_batch_size", "sum"])
def test_evaluate_and_predict_are_made_to_fit(reduction):
    x, y = Lengthening()[1]
    model, plain, callback = sequences(reduction, area=5 * 3 * 4), sequences(reduction), BatchFit()
    arguments = {"batch_size": 13, "verbose": 0}
    evaluated = model.evaluate(x, y, callbacks=[callback], return_dict=True, **arguments)
    assert_same_logs(evaluated, plain.evaluate(x, y, return_dict=True, **arguments))
    np.testing.assert_allclose(
        model.predict(x, callbacks=[callback], **arguments), plain.predict(x, **arguments), atol=1e-6
    )
    assert [(found.stage, found.rows) for found in callback.recoveries] == [("test", 13), ("prediction", 13)]


def test_validation_inside_a_fit_recovers():
    def validated(model, *callbacks):
        x, y = Lengthening()[1]
        lengthen = keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: setattr(validation, "is_late", True))
        validation = Lengthening()
        return model.fit(x, y, 18, verbose=0, validation_data=validation, callbacks=[*callbacks, lengthen]).history

    assert_same_logs(validated(sequences(area=AREA), callback := sizer(18)), validated(sequences()))
    assert callback.recoveries[0] == batchfit.Recovery(0, 18, 2, "validation")


def test_when_no_row_fits_the_frameworks_error_says_so():
    with pytest.raises(Exception, match=r"(?s)RESOURCE_EXHAUSTED.*even a single row"):
        net(gate=Gate(val_limit=0)).predict(arrays(4)[0], verbose=0, callbacks=[BatchFit()])


class FailingInBackward(keras.layers.Layer):
    """On TensorFlow it is slow to fail, so that updates which do not wait for it have time to happen."""

    def __init__(self, area):
        super().__init__()
        self.gate = Gate(area=area)

    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        @keras.ops.custom_gradient
        def identity(x):
            def backward(*given, upstream=None):
                upstream = given[0] if upstream is None else upstream
                if BACKEND == "tensorflow":
                    busy = keras.ops.ones((600, 600))
                    upstream += keras.ops.min(keras.ops.minimum((busy + keras.ops.max(upstream) ** 2) @ busy, 0))
                return self.gate.call(upstream)

            return x + 0, backward

        return identity(x)


NO_PARTS = pytest.mark.xfail(strict=True, reason="a layer with a custom gradient has to see the whole batch")


@pytest.mark.parametrize("word", ["mean", pytest.param("auto", marks=NO_PARTS)])
def test_an_error_in_the_backward_pass_leaves_no_update_half_made(word):
    def made(area):
        keras.utils.set_random_seed(0)
        layers = keras.layers
        body = [layers.Embedding(9, 4), FailingInBackward(area), layers.Dense(4, "tanh")]
        model = keras.Sequential([keras.Input((None,), dtype="int32"), *body, layers.GlobalAveragePooling1D()])
        model.compile(keras.optimizers.Adam(0.01), "mse")
        return model

    fit(model := made(AREA), BatchFit(verbose=False, loss_reduction=word))
    fit(plain := made(10**9))
    assert_same_weights(model, plain, atol=1e-5)


MIXED = pytest.mark.xfail(strict=True, reason="a total that adds a sum to a mean is taken for one or the other")


@pytest.mark.parametrize("second", ["sum", pytest.param("sum_over_batch_size", marks=MIXED)])
def test_each_outputs_summed_loss_is_that_of_the_whole_batch(second):
    def logs(limit, *callbacks):
        keras.utils.set_random_seed(0)
        gated = Gate(val_limit=limit)(inputs := keras.Input((4,)))
        model = keras.Model(inputs, [keras.layers.Dense(1, name=name)(gated) for name in "ab"])
        model.compile("sgd", [keras.losses.MeanSquaredError(way) for way in ("sum", second)])
        x = arrays(40)[0]
        return model.evaluate(x, [x[:, :1], x[:, 1:2]], 20, verbose=0, callbacks=list(callbacks), return_dict=True)

    assert_same_logs(logs(7, BatchFit()), logs(99))


def test_a_model_that_needs_its_whole_batch_predicts_under_a_limit():
    def outputs(*callbacks):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input(batch_shape=(20, 2, 2)), keras.layers.SimpleRNN(2, stateful=True)])
        return model.predict(arrays(40)[0].reshape(40, 2, 2), 20, verbose=0, callbacks=list(callbacks))

    np.testing.assert_array_equal(outputs(BatchFit(memory_limit="2GiB")), outputs())


def test_a_predict_function_of_the_users_own_is_called():
    class Counting(keras.Sequential):
        def make_predict_function(self, force=False):
            super().make_predict_function(force)
            own = self.predict_function
            self.predict_function = lambda *arguments: calls.append(1) or own(*arguments)

    calls = []
    Counting([keras.Input((4,)), keras.layers.Dense(1)]).predict(arrays(40)[0], 20, verbose=0, callbacks=[BatchFit()])
    assert calls == [1, 1]
