"""Memory runs out after the search, and the run is still the undisturbed one."""

import keras
import numpy as np
import pytest

import batchfit
from batchfit.keras import BatchFit
from tests.keras.models import Gate, arrays, assert_same_weights, net, sizer

pytestmark = pytest.mark.filterwarnings("ignore::batchfit.BatchFitWarning")
BACKEND = keras.backend.backend()


def sequences(reduction="sum_over_batch_size", area=10**9, kind=keras.Sequential, **arguments):
    keras.utils.set_random_seed(0)
    layers = keras.layers
    body = [layers.Embedding(9, 4), Gate(area=area), layers.Dense(4, "tanh"), layers.GlobalAveragePooling1D()]
    model = kind([keras.Input((None,), dtype="int32"), *body, layers.Dense(1)])
    optimizer = keras.optimizers.SGD(0.01, momentum=0.9, global_clipnorm=1.0, **arguments.pop("optimizer", {}))
    model.compile(optimizer, keras.losses.MeanSquaredError(reduction), metrics=["mae"], **arguments)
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
    # JAX is never let run into the error.
    assert callback.recoveries[:1] == ([] if BACKEND == "jax" else [batchfit.Recovery(3, 18, 2)])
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


def test_a_step_with_several_updates_makes_them_for_each_part():
    with pytest.warns(batchfit.BatchFitWarning, match="each as a step of its own"):
        fit(model := sequences(area=AREA, kind=TwoUpdates), sizer(18))
    assert int(model.optimizer.iterations) >= 2 * (3 + 3 * 2)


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
