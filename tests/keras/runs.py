"""Runs a recipe, with batchfit or without it, and compares what two runs leave."""

import functools

import keras
import numpy as np
import pytest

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
