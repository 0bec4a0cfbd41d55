"""A batch that does not fit makes the plain run's update, logs and calls of callbacks, whatever the loss is."""

import functools

import keras
import numpy as np
import pytest

from batchfit._backends.keras import updates
from batchfit._backends.keras.step_functions import step_function
from batchfit.keras import BatchFit
from tests.keras import recipes
from tests.keras.recipes import BACKEND

pytestmark = pytest.mark.filterwarnings("ignore::batchfit.BatchFitWarning")
COMPILERS = {"tensorflow": ["graph", "xla"], "jax": ["xla", "eager"], "torch": ["eager"]}[BACKEND]
KEEP = {"effective_batch_size": "keep", "verbose": False}


class Logger(keras.callbacks.Callback):
    def on_train_begin(self, logs=None):
        self.logs = []

    def on_train_batch_end(self, batch, logs=None):
        self.logs.append({"batch": batch, **logs})


def run(recipe, compiler, *callbacks, **settings):
    """All that the run leaves: its variables, the optimizer's too, and the logs of each batch."""
    keras.utils.set_random_seed(0)
    model, own_settings, data = recipe()
    model.compile(**own_settings | settings, jit_compile=compiler == "xla")
    logger = Logger()
    model.fit(**data, batch_size=32, epochs=2, shuffle=False, verbose=0, callbacks=[*callbacks, logger])
    # Seeds move once for each part.
    variables = [one for one in (*model.variables, *model.optimizer.variables) if one.name != "seed_generator_state"]
    return [variable.numpy() for variable in variables], logger.logs


plain_run = functools.cache(run)


def assert_same(ours, own):
    for first, second in zip(ours[0], own[0], strict=True):
        np.testing.assert_allclose(first, second, rtol=1e-4, atol=2e-5)
    for first, second in zip(ours[1], own[1], strict=True):
        assert first == pytest.approx(second, rel=1e-4)


@pytest.fixture
def shortage(monkeypatch):
    """From the third batch on, a whole batch fails once it has moved statistics, seeds and metrics."""
    kind = type(step_function(recipes.body(), "predict"))
    whole = kind.whole

    def failing(function, batch):
        function.calls = getattr(function, "calls", 0) + 1
        if function.kind != "train" or not function.own or function.recomputed or function.calls < 3:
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
