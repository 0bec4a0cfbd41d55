"""A large frozen backbone: left out of the saved copy where the backend allows, and put back all the same."""

import keras
import numpy as np
import pytest

import batchfit
from batchfit._trial.stash import Stash

MIB = 1 << 20


class Teacher(keras.layers.Dense):
    def call(self, x):
        self.kernel.assign(self.kernel * 0.5)
        return super().call(x)


def search_behind_a_backbone(last_layer):
    backbone = [keras.layers.Dense(2048, kernel_initializer="ones", trainable=False) for _ in range(23)]
    model = keras.Sequential([keras.Input((2048,)), *backbone, last_layer, keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    last_layer.kernel.assign(np.ones((2048, 2048)))
    rows = np.zeros((8, 2048), "float32")
    batchfit.find_max_batch(model, (rows, rows[:, :1]), verbose=False)


def test_it_is_left_out_unless_each_step_uses_up_its_arrays(monkeypatch):
    offered, takes_in_memory = [], Stash.takes_in_memory

    def noting(stash, nbytes, shares_host):
        offered.append(nbytes)
        return takes_in_memory(stash, nbytes, shares_host)

    monkeypatch.setattr(Stash, "takes_in_memory", noting)
    search_behind_a_backbone(keras.layers.Dense(2048, trainable=False))
    assert sum(offered) / MIB == pytest.approx(384 if keras.backend.backend() == "jax" else 256, abs=2)


def test_a_frozen_variable_that_a_step_writes_is_put_back():
    search_behind_a_backbone(teacher := Teacher(2048, trainable=False))
    assert (teacher.kernel.numpy() == 1).all()
