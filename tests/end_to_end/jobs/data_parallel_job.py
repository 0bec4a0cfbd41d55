"""`keras.distribution` on four host devices of JAX."""

import jax
import keras
import numpy as np
import pytest

import batchfit
from batchfit.keras import BatchFit
from tests.keras import recipes
from tests.keras.runs import KEEP, assert_same, run
from tools.processes import freeze_imports

freeze_imports()
ONLY_THE_SIZE = {"objective": "memory", "min_steps_per_epoch": 1, "lr_scaling": None}
inputs = np.random.default_rng(0).normal(size=(1000, 256, 4)).astype("float32")
targets = inputs.mean((1, 2))


def make():
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(64), keras.layers.BatchNormalization(momentum=0.5), keras.layers.Dropout(0.1)]
    head = [keras.layers.GlobalAveragePooling1D(), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((256, 4)), *layers, *head])
    model.compile(keras.optimizers.Adam(), "mse")
    return model


def fit(model, size, *callbacks):
    validation = (inputs[:200], targets[:200])
    return model.fit(inputs, targets, size, 2, 0, list(callbacks), validation_data=validation, shuffle=False).history


assert jax.device_count() == 4
on_one = batchfit.find_max_batch(make(), (inputs, targets), memory_limit="8MiB")
keras.distribution.set_distribution(keras.distribution.DataParallel())

ours, callback = make(), BatchFit(memory_limit="8MiB", **ONLY_THE_SIZE)
history = fit(ours, 16, callback)
result = callback.result
assert result.limited_by == "memory"
assert 0.8 * on_one.batch_size <= result.batch_size <= 1.1 * on_one.batch_size  # the limit is that of each device
assert result.global_batch_size == result.effective_batch_size == 4 * result.batch_size
typed = fit(plain := make(), result.global_batch_size)
assert history["loss"] == typed["loss"]
assert history["val_loss"] == pytest.approx(typed["val_loss"])
for weight, other in zip(ours.weights, plain.weights, strict=True):
    np.testing.assert_array_equal(weight.numpy(), other.numpy())
    assert len(weight.value.sharding.device_set) == 4

called = batchfit.find_max_batch(make(), (inputs, targets), memory_limit="8MiB")
assert called.global_batch_size == 4 * called.batch_size == result.global_batch_size

fit(kept := make(), 400, keeping := BatchFit(memory_limit="8MiB", effective_batch_size="keep"))
assert keeping.result.accumulation_steps > 1
assert keeping.result.effective_batch_size == 400
assert all(len(variable.value.sharding.device_set) == 4 for variable in kept.optimizer.variables)

for recipe in (recipes.masked_tokens, recipes.dice, recipes.batch_norm):
    assert_same(run(recipe, "xla", keeping := BatchFit(max_batch_size=3, **KEEP)), run(recipe, "xla"))
    assert bool(keeping.result.recomputed) == (recipe is not recipes.masked_tokens)

stops_short = BatchFit(**ONLY_THE_SIZE)
make().fit(inputs[:999], targets[:999], 16, 1, 0, [stops_short], steps_per_epoch=999 // 16)
assert stops_short.result.global_batch_size == 16

mesh = keras.distribution.DeviceMesh((2, 2), ("batch", "model"))
keras.distribution.set_distribution(keras.distribution.ModelParallel(layout_map=keras.distribution.LayoutMap(mesh)))
with pytest.raises(batchfit.InputError, match="ModelParallel"):
    fit(make(), 16, BatchFit())
print("passed")
