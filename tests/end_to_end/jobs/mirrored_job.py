"""MirroredStrategy over two logical CPUs, which must be set up before TensorFlow starts."""

import keras
import pytest
import tensorflow as tf

import batchfit
from batchfit.keras import BatchFit
from tests.keras import recipes
from tests.keras.models import Gate, arrays, assert_same_weights, net, sizer
from tests.keras.runs import KEEP, assert_same, run

tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)
x, y = arrays()
with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
    model, typed = net(gate=Gate(20), stateful=False), net(keras.optimizers.SGD(0.036), Gate(), stateful=False)
callback = sizer(None)
with pytest.raises(batchfit.BatchFitError, match=r"over 2 devices\. Use 32 or 34"):
    model.fit(x, y, callbacks=[sizer(effective_batch_size=33)])
model.fit(x, y, batch_size=10, validation_data=(x, y), callbacks=[callback], verbose=0)
typed.fit(x, y, batch_size=36, validation_data=(x, y), verbose=0)
assert_same_weights(model, typed)
for recipe in (recipes.summed, recipes.masked_tokens, recipes.batch_norm):
    with model.distribute_strategy.scope():
        ours, own = run(recipe, "graph", kept := BatchFit(max_batch_size=4, **KEEP)), run(recipe, "graph")
    assert_same(ours, own)
    assert (kept.result.effective_batch_size, bool(kept.result.recomputed)) == (32, recipe is not recipes.summed)
model._distribute_strategy = type("MultiWorkerMirroredStrategy", (), {"num_replicas_in_sync": 4})()
with pytest.raises(batchfit.BatchFitError, match="does not support MultiWorkerMirroredStrategy"):
    batchfit.find_max_batch(model, (x, y))
print(callback.result.batch_size, callback.result.global_batch_size)
