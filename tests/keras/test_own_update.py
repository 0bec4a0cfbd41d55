"""A batch that does not fit makes the plain run's update, logs and calls of callbacks, whatever the loss is."""

import zipfile

import keras
import numpy as np
import pytest

from batchfit._backends.keras import updates
from batchfit._backends.keras.step_functions import step_function
from batchfit.keras import BatchFit
from tests.keras import recipes
from tests.keras.recipes import BACKEND
from tests.keras.runs import KEEP, assert_same, plain_run, run

pytestmark = pytest.mark.filterwarnings("ignore::batchfit.BatchFitWarning")
COMPILERS = {"tensorflow": ["graph", "xla"], "jax": ["xla", "eager"], "torch": ["eager"]}[BACKEND]


@pytest.fixture
def shortage(monkeypatch):
    """From the third batch on, a whole batch fails once it has moved statistics, seeds and metrics."""
    kind = type(step_function(recipes.body(), "predict"))
    whole = kind.whole

    def failing(function, batch):
        function.calls = getattr(function, "calls", 0) + 1
        if function.kind != "train" or not function.original or function.recomputed or function.calls < 3:
            return whole(function, batch)
        if BACKEND != "jax":
            with updates.intercepted(function.model, lambda update: None):
                function.model.train_step(batch)
        raise RuntimeError("RESOURCE_EXHAUSTED")

    monkeypatch.setattr(kind, "whole", failing)


TABLE = pytest.mark.parametrize("recipe", [*recipes.ADDITIVE, *recipes.OTHERS], ids=lambda recipe: recipe.__name__)


@pytest.mark.parametrize("compiler", COMPILERS)
@TABLE
def test_from_the_start(recipe, compiler):
    assert_same(run(recipe, compiler, callback := BatchFit(max_batch_size=8, **KEEP)), plain_run(recipe, compiler))
    result = callback.result
    assert (result.effective_batch_size, result.lr_factor, callback.recoveries) == (32, 1, [])
    expected = (8, 4, False) if recipe in recipes.ADDITIVE else (32, 1, True)
    assert (result.batch_size, result.accumulation_steps, bool(result.recomputed)) == expected


@pytest.mark.parametrize("compiler", COMPILERS)
@TABLE
def test_in_mid_run(recipe, compiler, shortage):
    assert_same(run(recipe, compiler, callback := BatchFit(**KEEP)), plain_run(recipe, compiler))
    first = callback.recoveries[0]
    assert (first.step, first.rows, first.way) == (2, 32, "parts" if recipe in recipes.ADDITIVE else "recomputed")


USUAL = COMPILERS[0]


@pytest.mark.parametrize("recipe", [recipes.masked_tokens, recipes.batch_norm], ids=lambda recipe: recipe.__name__)
def test_several_steps_in_an_execution(recipe, shortage):
    ours = run(recipe, USUAL, callback := BatchFit(**KEEP), steps_per_execution=3)
    assert_same(ours, run(recipe, USUAL, steps_per_execution=3))
    assert callback.recoveries[0].step == 2


def tokens_in(batch):
    return np.count_nonzero(keras.ops.convert_to_numpy(batch[0]))


def own_step_with_a_mean():
    class Plain(recipes.Vae):
        def loss_of(self, x):
            return keras.ops.mean(keras.ops.square(self.decoder(self.encoder(x)[:, :2]) - x))

    return Plain(), {"optimizer": recipes.sgd()}, {"x": recipes.X[:96]}


@pytest.mark.parametrize(("recipe", "word"), [(recipes.masked_tokens, tokens_in), (own_step_with_a_mean, "mean")])
def test_the_users_word_gives_parts(recipe, word):
    ours = run(recipe, USUAL, callback := BatchFit(max_batch_size=12, loss_reduction=word, **KEEP))
    assert_same((ours[0], []), (plain_run(recipe, USUAL)[0], []))
    assert (callback.result.batch_size, callback.result.recomputed) == (8, ())


class Spy(keras.layers.Layer):
    calls = []

    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        self.calls.append(x.shape[0])
        return x


def test_a_batch_in_parts_runs_each_row_once_and_its_traces_do_not_grow_with_the_parts():
    def calls_in_the_run(rows):
        def recipe():
            return recipes.body(Spy()), {"optimizer": "sgd", "loss": "mse"}, {"x": recipes.X[:96], "y": recipes.Y[:96]}

        forget = keras.callbacks.LambdaCallback(on_train_begin=lambda _: Spy.calls.clear())
        run(recipe, "eager" if BACKEND == "torch" else "xla", BatchFit(max_batch_size=rows, **KEEP), forget)
        return list(Spy.calls)

    if BACKEND == "torch":
        assert calls_in_the_run(2) == [2] * 96
    else:
        assert len(calls_in_the_run(2)) == len(calls_in_the_run(16)) <= 2


def test_dropout_has_the_same_mask_in_both_passes_and_another_in_each_piece():
    """Each of the 64 weights moves by the number of rows in which its unit was kept, and so does the loss."""
    keras.utils.set_random_seed(0)
    units = keras.layers.Dense(64, use_bias=False, kernel_initializer="ones")
    model = keras.Sequential([keras.Input((1,)), units, keras.layers.Dropout(0.5)])
    model.compile(keras.optimizers.SGD(1.0), lambda _, outputs: keras.ops.sum(outputs) / 2, jit_compile=USUAL == "xla")
    x, callback = np.ones((32, 1), "float32"), BatchFit(max_batch_size=4, **KEEP)
    (loss,) = model.fit(x, x, batch_size=32, verbose=0, callbacks=[callback]).history["loss"]
    kept = 1 - model.get_weights()[0][0]
    assert callback.result.recomputed
    assert kept.sum() == loss
    assert (kept % 8).any()


def long_rows(depth):
    hidden = [keras.layers.Dense(16, "tanh") for _ in range(depth)]
    model = keras.Sequential([keras.Input((4096, 1)), *hidden, keras.layers.GlobalAveragePooling1D()])
    x = np.random.default_rng(0).normal(size=(2, 4096, 1)).astype("float32")
    return model, {"optimizer": "adam", "loss": "mse"}, {"x": x, "y": x[:, :16, 0]}


@pytest.mark.parametrize(("depth", "limit"), [(40, "9MiB"), (24, "5MiB")])
def test_a_model_of_which_no_row_fits_trains_and_is_saved_without_a_sign_of_it(depth, limit):
    def fitted(*callbacks):
        keras.utils.set_random_seed(0)
        model, settings, data = long_rows(depth)
        model.compile(**settings, jit_compile=BACKEND != "torch")
        model.fit(**data, batch_size=1, shuffle=False, verbose=0, callbacks=list(callbacks))
        return model

    model, plain = fitted(callback := BatchFit(memory_limit=limit, **KEEP)), fitted()
    assert callback.result.recomputed
    assert_same((model.get_weights(), []), (plain.get_weights(), []))
    for ours, own in zip((model, model.optimizer, *model.layers), (plain, plain.optimizer, *plain.layers), strict=True):
        assert vars(ours).keys() == vars(own).keys()
    model.save("model.keras")
    assert b"batchfit" not in zipfile.ZipFile("model.keras").read("config.json")


@pytest.mark.parametrize("recipe", recipes.TRAPS, ids=lambda recipe: recipe.__name__)
def test_what_only_other_content_or_another_gradient_would_show(recipe):
    assert_same(run(recipe, USUAL, callback := BatchFit(max_batch_size=8, **KEEP)), run(recipe, USUAL))
    assert callback.result.recomputed


def test_a_stateful_layer_starts_from_zeros():
    def recipe():
        model = keras.Sequential([keras.Input(batch_shape=(32, 3, 2)), keras.layers.GRU(4, stateful=True)])
        return model, {"optimizer": "sgd", "loss": "mse"}, {"x": recipes.X[:96].reshape(96, 3, 2), "y": recipes.Y[:96]}

    assert_same(run(recipe, USUAL, BatchFit(**KEEP)), run(recipe, USUAL))


def test_parts_and_a_whole_batch_that_have_nothing_to_count():
    def recipe():
        def counted(y_true, y_pred):
            errors = keras.ops.square(y_true - y_pred) * (is_set := keras.ops.cast(y_true != 0, "float32"))
            return keras.ops.sum(errors) / keras.ops.sum(is_set)

        return recipes.body(), {"optimizer": recipes.sgd(), "loss": counted}, {"x": recipes.X, "y": targets}

    targets = recipes.Y * (np.arange(100) % 32 >= 8)[:, None] + (np.arange(100) >= 96)[:, None]
    word = {"loss_reduction": lambda batch: np.count_nonzero(keras.ops.convert_to_numpy(batch[1]))}
    assert_same(run(recipe, USUAL, BatchFit(max_batch_size=8, **word, **KEEP)), run(recipe, USUAL))

    def weighted():
        loss, weights = (
            keras.losses.MeanSquaredError("mean_with_sample_weight"),
            (np.arange(100) > 45).astype("float32"),
        )
        return (
            recipes.body(regularizer="l2"),
            {"optimizer": "sgd", "loss": loss},
            {"x": recipes.X, "y": recipes.Y, "sample_weight": weights},
        )

    assert_same(run(weighted, USUAL, BatchFit(max_batch_size=8, **KEEP)), run(weighted, USUAL))


@pytest.mark.xfail(BACKEND == "tensorflow", strict=True, reason="Keras weighs a short batch by what its trace knows")
def test_each_outputs_log_after_a_short_batch():
    def recipe():
        return *recipes.several_outputs()[:2], {"x": recipes.X, "y": {"a": recipes.Y, "b": -recipes.Y}}

    assert_same(run(recipe, USUAL, BatchFit(max_batch_size=8, **KEEP)), run(recipe, USUAL))
