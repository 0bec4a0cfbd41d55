import gc

import keras
import keras_tuner
import pytest

from batchfit.keras_tuner import BatchFitHyperModel
from tests.keras.models import Gate, arrays, assert_same_weights, net, rate
from tests.keras.test_recovery import AREA, Lengthening, fit, sequences

X, Y = arrays(64)
OPTIONS = {"min_steps_per_epoch": 1, "mode": "power", "min_batch_size": 8, "warmup_steps": 0, "verbose": False}


def build(hp):
    return net(gate=Gate(hp.Choice("limit", [8, 16, 32])), stateful=False)


def search(tuner, **arguments):
    tuner.search(X, Y, **{"batch_size": 64, "epochs": 1, "verbose": 0} | arguments)
    return list(tuner.oracle.trials.values())


@pytest.mark.parametrize(
    "make_tuner",
    [
        lambda model: keras_tuner.RandomSearch(model, "loss", max_trials=3, executions_per_trial=2, seed=1),
        lambda model: keras_tuner.Hyperband(model, "loss", max_epochs=2, factor=2, seed=1),
        lambda model: keras_tuner.BayesianOptimization(model, "loss", max_trials=3, num_initial_points=2, seed=1),
    ],
    ids=["random", "hyperband", "bayesian"],
)
def test_oversized_trials_in_a_row_each_record_their_size_and_rate(make_tuner):
    trials = search(make_tuner(BatchFitHyperModel(build, **OPTIONS)))
    assert len(trials) >= 3
    for trial in trials:
        limit = trial.hyperparameters["limit"]
        assert trial.metrics.get_last_value("batch_size") == limit
        assert trial.metrics.get_last_value("learning_rate") == pytest.approx(0.01 * limit / 64)


def test_models_that_fit_at_no_size_lose_their_trials_and_memory_does_not_pile_up():
    alive = []

    def build(hp):
        gc.collect()
        alive.append(sum(type(each) is Gate for each in gc.get_objects()))
        return net(gate=Gate(hp.Choice("limit", [-3, -2, -1, 0, 8, 9, 10])), stateful=False)

    trials = search(keras_tuner.GridSearch(BatchFitHyperModel(build, **OPTIONS), "loss"))
    assert [trial.status for trial in trials] == ["FAILED"] * 4 + ["COMPLETED"] * 3
    assert "fits at no batch size" in trials[0].message
    assert max(alive) <= alive[0] + 1


def test_a_hypermodels_own_fit_is_kept_and_the_best_model_retrains_at_its_size():
    class Own(keras_tuner.HyperModel):
        def build(self, hp):
            return build(hp)

        def fit(self, hp, model, x, y, **arguments):
            return model.fit(x * hp.Fixed("gain", 2), y, **arguments).history["loss"][-1]

    hypermodel = BatchFitHyperModel(Own(), **OPTIONS)
    tuner = keras_tuner.RandomSearch(hypermodel, max_trials=1)
    (trial,) = search(tuner)
    best = tuner.get_best_hyperparameters()[0]
    model = hypermodel.build(best)
    hypermodel.fit(best, model, X, Y, batch_size=64, verbose=0)
    assert best["gain"] == 2
    assert hypermodel.result.batch_size == trial.metrics.get_last_value("batch_size")
    assert rate(model) == pytest.approx(trial.metrics.get_last_value("learning_rate"))
    assert isinstance(model, keras.Model)


@pytest.mark.filterwarnings("ignore::batchfit.BatchFitWarning")
def test_the_hypermodel_recovers():
    hypermodel, data = BatchFitHyperModel(lambda hp: sequences(area=AREA), verbose=False), Lengthening()
    lengthen = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: setattr(data, "is_late", True))
    model = hypermodel.build(hp := keras_tuner.HyperParameters())
    hypermodel.fit(hp, model, data, epochs=2, shuffle=False, verbose=0, callbacks=[lengthen])
    fit(plain := sequences())
    assert_same_weights(model, plain, atol=1e-6)
    assert hypermodel.recoveries
